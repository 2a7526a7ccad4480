#include "tools/cli/checkpointer.h"

#include <random>
#include "absl/strings/str_format.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/states.h"
#include "runtime/job/facts.h"
#include "tools/cli/errors.h"

namespace lockstep::cli {
namespace {

using runtime::Checkpoint;
using runtime::WithContext;

}  // namespace

absl::StatusOr<Checkpointer> Checkpointer::Create(runtime::Job& job, runtime::Session& session,
                                                  const std::filesystem::path& out,
                                                  ResultsFolder* folder) {
  std::random_device random;
  LOCKSTEP_ASSIGN_OR_RETURN(auto names, job.Share(absl::StrFormat("%08x%08x", random(), random())));
  return Checkpointer(job, session, out, folder, std::move(names[0]));
}

absl::StatusOr<int64_t> Checkpointer::Resume(runtime::Cursor& cursor) {
  std::vector<int64_t> steps;
  if (folder_ != nullptr) {
    store_.RemoveDrafts();
    LOCKSTEP_ASSIGN_OR_RETURN(steps, store_.Steps());
  }
  std::vector<std::pair<int64_t, absl::Status>> damaged;
  for (size_t next = 0; saved_ == 0; ++next) {
    const int64_t own = next < steps.size() ? steps[next] : 0;
    LOCKSTEP_ASSIGN_OR_RETURN(const auto chosen, job_.ShareWords({&own, 1}));
    const int64_t step = chosen[0][0];
    if (step == 0) break;
    const absl::StatusOr<Checkpoint> checkpoint = runtime::OpenVerified(job_, PathOf(step));
    if (absl::IsDataLoss(checkpoint.status())) {
      damaged.emplace_back(step, checkpoint.status());
      continue;
    }
    LOCKSTEP_RETURN_IF_ERROR(checkpoint.status());
    const std::string context = "cannot resume from " + PathOf(step).string();
    if (checkpoint->manifest().step != step)
      return runtime::Invalid(context, ": it holds step ", checkpoint->manifest().step);
    const absl::StatusOr<std::string> moved = cursor.MoveTo(checkpoint->manifest().data);
    if (!moved.ok()) return WithContext(context, moved.status());
    absl::StatusOr<std::vector<std::string>> warnings = runtime::Restore(session_, *checkpoint);
    if (!warnings.ok()) return WithContext(context, warnings.status());
    if (!moved->empty()) warnings->push_back(*moved);
    for (size_t i = 0; folder_ != nullptr && i < warnings->size(); ++i)
      PrintWarning(absl::StrCat(PathOf(step).string(), ": ", (*warnings)[i]));
    saved_ = step;
  }
  if (saved_ == 0 && !damaged.empty()) {
    return absl::DataLossError(
        absl::StrCat("every checkpoint is damaged: ", damaged[0].second.message(),
                     "\nnote: to start afresh, remove ", store_.folder().string()));
  }
  if (folder_ == nullptr) return saved_;
  for (const auto& [step, damage] : damaged) {
    LOCKSTEP_ASSIGN_OR_RETURN(const std::filesystem::path aside, store_.SetAside(step));
    PrintWarning(absl::StrCat(damage.message(), "; it is now in ", aside.string(),
                              ", and the run goes on from step ", saved_));
  }
  LOCKSTEP_RETURN_IF_ERROR(folder_->RewindTo(saved_));
  return saved_;
}

std::string Checkpointer::DraftName(int64_t step) const { return absl::StrCat(run_, "-", step); }

absl::Status Checkpointer::WriteParts(int64_t step, const runtime::DataPosition& data) {
  if (folder_ == nullptr && !runtime::NeedsAllProcesses(session_.program()))
    return absl::OkStatus();
  LOCKSTEP_ASSIGN_OR_RETURN(const std::filesystem::path draft, store_.Draft(DraftName(step)));
  return runtime::WriteOwnParts(session_, draft, {run_, step, data});
}

absl::Status Checkpointer::Publish(int64_t step, absl::Status written) {
  if (folder_ != nullptr) {
    // The metrics go first, so that no checkpoint is ever ahead of them.
    if (written.ok()) written = folder_->Sync();
    if (written.ok())
      written = store_.Publish(DraftName(step), step, runtime::CountParts(session_));
    if (!written.ok()) store_.RemoveDrafts();
  }
  if (written.ok()) saved_ = step;
  return WithContext(absl::StrCat("cannot save the checkpoint of step ", step), written);
}

absl::Status Checkpointer::Save(int64_t step, const runtime::DataPosition& data) {
  if (step == saved_) return absl::OkStatus();
  return Publish(step, runtime::Agree(job_, WriteParts(step, data)));
}

absl::Status Checkpointer::SaveAfterLeaving(int64_t step, const runtime::DataPosition& data) {
  if (step == saved_) return absl::OkStatus();
  absl::Status written = WriteParts(step, data);
  if (folder_ != nullptr && runtime::NeedsAllProcesses(session_.program()) && !job_.AwaitOthers()) {
    written.Update(absl::UnavailableError("not every process wrote its part"));
  }
  return Publish(step, written);
}

}  // namespace lockstep::cli
