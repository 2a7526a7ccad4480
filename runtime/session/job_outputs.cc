#include "runtime/session/job_outputs.h"

#include <algorithm>
#include <array>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/executor/sizes.h"
#include "runtime/io/files.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime {
namespace {

// `whole` has its shape, and each part is [outer, some of the axis, inner].
void Concatenate(std::span<const std::span<const std::byte>> parts, size_t axis, Tensor& whole) {
  const AxisCut cut = CutAtAxis(whole.dtype, whole.shape, axis);
  whole.bytes.resize(cut.outer * cut.extent * cut.inner_bytes);
  std::byte* to = whole.bytes.data();
  for (int64_t outer = 0; outer < cut.outer; ++outer) {
    for (const std::span<const std::byte> part : parts) {
      const int64_t piece = std::ssize(part) / cut.outer;
      to = std::copy_n(part.data() + outer * piece, piece, to);
    }
  }
}

Tensor Narrow(const Tensor& whole, size_t axis, RowRange range) {
  const AxisCut cut = CutAtAxis(whole.dtype, whole.shape, axis);
  Tensor part{whole.dtype, whole.shape, {}};
  part.shape[axis] = range.count;
  for (int64_t outer = 0; outer < cut.outer; ++outer) {
    const auto first = whole.bytes.begin() + (outer * cut.extent + range.first) * cut.inner_bytes;
    part.bytes.insert(part.bytes.end(), first, first + range.count * cut.inner_bytes);
  }
  return part;
}

}  // namespace

absl::StatusOr<Tensor> JoinParts(const plan::Output& output, std::vector<Tensor> parts) {
  if (parts.size() == 1) return std::move(parts[0]);
  const size_t axis = output.batch_axis();
  Tensor whole{output.dtype(), parts[0].shape, {}};
  whole.shape[axis] = 0;
  std::vector<std::span<const std::byte>> contents;
  for (const Tensor& part : parts) {
    contents.emplace_back(part.bytes);
    std::vector<int64_t> shape = part.shape;
    whole.shape[axis] = shape[axis] += whole.shape[axis];
    if (shape != whole.shape) {
      return absl::InternalError(absl::StrCat("the ranks' parts of output ",
                                              Quoted(TextOf(output.name())), " do not line up"));
    }
  }
  Concatenate(contents, axis, whole);
  return whole;
}

absl::StatusOr<Tensor> JoinInPool(Job& job, Pool pool, const TensorView& own, size_t axis,
                                  std::span<const int64_t> extents) {
  const AxisCut cut = CutAtAxis(own.dtype, own.shape, axis);
  Tensor whole{own.dtype, own.shape, {}};
  whole.shape[axis] = 0;
  std::vector<ByteRange> to(job.processes());
  std::vector<int64_t> from(job.processes());
  for (int process = pool.first; process < pool.first + pool.processes; ++process) {
    to[process].bytes = std::ssize(own.bytes);
    from[process] = cut.outer * extents[process] * cut.inner_bytes;
    whole.shape[axis] += extents[process];
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const auto outgoing, job.Outgoing(std::ssize(own.bytes)));
  std::ranges::copy(own.bytes, outgoing.begin());
  LOCKSTEP_ASSIGN_OR_RETURN(std::span<const std::byte> incoming, job.Exchange(to, from));
  std::vector<std::span<const std::byte>> parts;
  for (const int64_t bytes : std::span(from).subspan(pool.first, pool.processes)) {
    parts.push_back(incoming.first(bytes));
    incoming = incoming.subspan(bytes);
  }
  Concatenate(parts, axis, whole);
  return whole;
}

absl::StatusOr<Tensor> TakeOwnRows(Job& job, Pool pool, const plan::Program& program,
                                   const plan::Output& output, const Tensor& held, int64_t rows) {
  if (std::ranges::any_of(SymbolsIn(program, output.local_extent()), [&](uint32_t symbol) {
        return program.symbols()->Get(symbol)->kind() == plan::SymbolKind::Data;
      })) {
    return Invalid("the data decides the length of output ", Quoted(TextOf(output.name())),
                   ", so the processes of one replica cannot tell whose rows it has; give them ",
                   "all the whole batch, or leave that output out");
  }
  const size_t axis = output.batch_axis();
  LOCKSTEP_ASSIGN_OR_RETURN(const auto all, job.ShareWords(std::array{held.shape[axis], rows}));
  std::vector<int64_t> extents;
  int64_t earlier = 0;
  int64_t pooled = 0;
  for (int process = 0; process < job.processes(); ++process) {
    extents.push_back(all[process][0]);
    if (process < pool.first || process >= pool.first + pool.processes) continue;
    if (process == job.process()) earlier = pooled;
    pooled += all[process][1];
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const Tensor whole, JoinInPool(job, pool, held.view(), axis, extents));
  const int64_t each = pooled == 0 ? 0 : whole.shape[axis] / pooled;
  return Narrow(whole, axis, {earlier * each, rows * each});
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
