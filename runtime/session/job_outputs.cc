#include "runtime/session/job_outputs.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/executor/sizes.h"
#include "runtime/io/files.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime {

absl::StatusOr<Tensor> JoinParts(const plan::Output& output, std::vector<Tensor> parts) {
  if (parts.size() == 1) return std::move(parts[0]);
  const size_t axis = output.batch_axis();
  Tensor whole{output.dtype(), parts[0].shape, {}};
  whole.shape[axis] = 0;
  for (const Tensor& part : parts) {
    std::vector<int64_t> shape = part.shape;
    whole.shape[axis] = shape[axis] += whole.shape[axis];
    if (shape != whole.shape) {
      return absl::InternalError(absl::StrCat("the ranks' parts of output ",
                                              Quoted(TextOf(output.name())), " do not line up"));
    }
  }
  const AxisCut cut = CutAtAxis(whole.dtype, whole.shape, axis);
  whole.bytes.resize(cut.outer * cut.extent * cut.inner_bytes);
  std::byte* to = whole.bytes.data();
  for (int64_t outer = 0; outer < cut.outer; ++outer) {
    for (const Tensor& part : parts) {
      const int64_t piece = part.shape[axis] * cut.inner_bytes;
      to = std::copy_n(part.bytes.data() + outer * piece, piece, to);
    }
  }
  return whole;
}

absl::StatusOr<std::vector<Tensor>> ExchangeParts(Job& job, const Tensor& own, bool to_all) {
  LOCKSTEP_ASSIGN_OR_RETURN(auto shapes, job.ShareWords(own.shape));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto contents, to_all ? job.Share(AsText(own.bytes))
                                                        : job.GatherAtFirst(AsText(own.bytes)));
  std::vector<Tensor> parts;
  if (!to_all && job.process() != 0) return parts;
  for (int process = 0; process < job.processes(); ++process) {
    const std::span<const std::byte> bytes = AsBytes(contents[process]);
    parts.push_back({own.dtype, std::move(shapes[process]), {bytes.begin(), bytes.end()}});
  }
  return parts;
}

absl::StatusOr<std::vector<Tensor>> GatherOutput(Job& job, const plan::Program& program,
                                                 const plan::Output& output, Tensor own,
                                                 bool own_data) {
  const bool ragged = own_data && std::any_of(output.shape()->begin(), output.shape()->end(),
                                              [&](const auto* extent) {
                                                return IsRagged(program, extent->size());
                                              });
  std::vector<Tensor> parts;
  if (job.processes() == 1 || (output.local_extent() < 0 && !ragged)) {
    if (job.process() == 0) parts.push_back(std::move(own));
    return parts;
  }
  LOCKSTEP_ASSIGN_OR_RETURN(parts, ExchangeParts(job, own, /*to_all=*/false));
  if (own_data || job.process() != 0) return parts;
  std::vector<Tensor> whole;
  LOCKSTEP_ASSIGN_OR_RETURN(whole.emplace_back(), JoinParts(output, std::move(parts)));
  return whole;
}

}  // namespace lockstep::runtime
