#include "tools/cli/feed.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "runtime/base/status.h"
#include "runtime/job/facts.h"
#include "runtime/session/job_batches.h"

namespace lockstep::cli {
namespace {

using runtime::WithContext;

constexpr std::string_view kRank = "{rank}";

}  // namespace

bool IsOwnData(std::string_view path) { return path.find(kRank) != std::string_view::npos; }

absl::StatusOr<std::unique_ptr<Feed>> Feed::Open(runtime::Job& job, const plan::Program& program,
                                                 std::string_view path,
                                                 const runtime::DataOptions& options) {
  const std::string own_path = absl::StrReplaceAll(path, {{kRank, absl::StrCat(job.process())}});
  LOCKSTEP_ASSIGN_OR_RETURN(auto dataset, runtime::Dataset::Open(own_path, program, options));
  int64_t steps = dataset->batches_an_epoch();
  if (IsOwnData(path)) {
    LOCKSTEP_ASSIGN_OR_RETURN(const auto counts, job.ShareWords({&steps, 1}));
    steps = std::ranges::max(counts)[0];
  } else {
    LOCKSTEP_RETURN_IF_ERROR(
        runtime::RequireSame(job, {{"the number of batches in --data", absl::StrCat(steps)}}));
  }
  return std::unique_ptr<Feed>(new Feed(job, std::move(dataset), IsOwnData(path), steps));
}

void Feed::Start(int64_t steps) {
  const int64_t own = dataset_->batches_an_epoch();
  batches_ = std::make_unique<runtime::Prefetcher>(
      *dataset_, 0, steps / steps_an_epoch_ * own + std::min(own, steps % steps_an_epoch_));
}

absl::Status Feed::Step(runtime::Session& session) {
  const plan::Program& program = session.program();
  const bool has_data = taken_ % steps_an_epoch_ < dataset_->batches_an_epoch();
  const std::string step = absl::StrCat("step ", ++taken_);
  const absl::StatusOr<runtime::Batch> batch = has_data ? batches_->Next() : runtime::Batch{};
  if (!batch.ok()) return WithContext(step, batch.status());

  const runtime::TensorMap& tensors = batch->contents.tensors;
  const auto in_batch = [&](const absl::Status& status) {
    if (status.ok()) return status;
    return WithContext(has_data ? absl::StrCat(step, " (", batch->origin, ")") : step, status);
  };
  if (has_data) LOCKSTEP_RETURN_IF_ERROR(in_batch(runtime::CountRows(program, tensors).status()));
  if (!own_data_) {
    LOCKSTEP_RETURN_IF_ERROR(WithContext(step, runtime::RequireSameBatch(job_, program, tensors)));
    return in_batch(session.Step(tensors));
  }
  const auto own = runtime::JoinBatches(job_, program, has_data ? &tensors : nullptr);
  if (!own.ok()) return WithContext(step, own.status());
  return in_batch(session.Step(own->contents.tensors, own->part));
}

}  // namespace lockstep::cli
