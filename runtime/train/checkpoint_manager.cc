#include "runtime/train/checkpoint_manager.h"

#include <unistd.h>

#include <iostream>

#include "absl/strings/str_cat.h"
#include "runtime/base/messages.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/states.h"
#include "runtime/io/files.h"

namespace lockstep::runtime {

namespace fs = std::filesystem;

absl::StatusOr<CheckpointManager> CheckpointManager::Create(Job& job, Session& session,
                                                            const fs::path& out,
                                                            ResultsFolder* folder) {
  LOCKSTEP_ASSIGN_OR_RETURN(Checkpointer checkpointer, Checkpointer::Create(job, session));
  return CheckpointManager(job, session, out, folder, std::move(checkpointer));
}

CheckpointManager::CheckpointManager(Job& job, Session& session, const fs::path& out,
                                     ResultsFolder* folder, Checkpointer checkpointer)
    : job_(job),
      session_(session),
      folder_(folder),
      checkpointer_(std::move(checkpointer)),
      store_(out / ResultsFolder::kCheckpoints),
      had_store_(FileStamp::Of(store_.folder()).has_value()) {}

absl::Status CheckpointManager::Resume(Feed& feed, bool new_data) {
  std::vector<int64_t> steps;
  if (folder_ != nullptr) {
    LOCKSTEP_ASSIGN_OR_RETURN(steps, store_.Steps());
  }
  for (size_t next = 0; saved_ == 0; ++next) {
    const int64_t own = next < steps.size() ? steps[next] : 0;
    LOCKSTEP_ASSIGN_OR_RETURN(const auto chosen, job_.ShareWords({&own, 1}));
    const int64_t step = chosen[0][0];
    if (step == 0) break;
    const std::string path = store_.PathOf(step);
    const absl::StatusOr<Checkpoint> checkpoint = OpenVerified(job_, path);
    if (absl::IsDataLoss(checkpoint.status())) {
      damaged_.emplace_back(step, checkpoint.status());
      continue;
    }
    LOCKSTEP_RETURN_IF_ERROR(checkpoint.status());
    const std::string context = "cannot resume from " + path;
    if (checkpoint->manifest().step != step)
      return Invalid(context, ": it holds step ", checkpoint->manifest().step);
    const auto warnings = Restore(session_, *checkpoint);
    if (!warnings.ok()) return WithContext(context, warnings.status());
    LOCKSTEP_RETURN_IF_ERROR(
        WithContext(context, feed.Resume(checkpoint->manifest().data, new_data)));
    for (size_t i = 0; folder_ != nullptr && i < warnings->size(); ++i)
      PrintWarning(absl::StrCat(path, ": ", (*warnings)[i]));
    resumed_ = checkpoint->manifest();
    saved_ = step;
    newest_ = {path};
  }
  if (saved_ > 0 || damaged_.empty()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("every checkpoint is damaged: ", damaged_[0].second.message(),
                   "\nnote: to start afresh, choose another --out"));
}

absl::Status CheckpointManager::Rewind(int64_t last_step) {
  if (folder_ == nullptr) return absl::OkStatus();
  LOCKSTEP_RETURN_IF_ERROR(folder_->CheckResumable(resumed_ ? &*resumed_ : nullptr, last_step));
  RemoveTemporaries(store_.folder());
  for (const auto& [step, damage] : damaged_) {
    LOCKSTEP_ASSIGN_OR_RETURN(const fs::path aside, store_.SetAside(step));
    PrintWarning(absl::StrCat(damage.message(), "; it is now in ", aside.string(),
                              ", and the run goes on from step ", saved_));
  }
  LOCKSTEP_RETURN_IF_ERROR(folder_->RewindTo(saved_));
  if (!resumed_) {
    std::cerr << "There is no checkpoint, so the run starts afresh\n";
  } else {
    std::cerr << absl::StrCat("Resuming after step ", saved_,
                              resumed_->data.mendable ? ", with the later data as it is now" : "",
                              "\n");
  }
  return absl::OkStatus();
}

SaveRequest CheckpointManager::RequestFor(int64_t step, const DataPosition& data) const {
  return {.step = step,
          .data = data,
          .path = store_.PathOf(step),
          // So a rescue folder can be the --out of a run that resumes.
          .rescue_name = CheckpointStore(ResultsFolder::kCheckpoints).PathOf(step),
          .check_path = [this] { return folder_->CheckHeld(); },
          // The metrics go first, so that no checkpoint is ever ahead of them.
          .before_publishing = [this] { return folder_->Sync(); }};
}

absl::Status CheckpointManager::Record(int64_t step, absl::StatusOr<SavedCheckpoint> saved) {
  const std::string context = absl::StrCat("cannot save the checkpoint of step ", step);
  if (folder_ != nullptr && !had_store_) rmdir(store_.folder().c_str());  // only if it is empty
  if (!saved.ok()) return WithContext(context, saved.status());
  saved_ = step;
  newest_ = *std::move(saved);
  if (folder_ == nullptr) return absl::OkStatus();
  CheckpointStore(newest_.path.parent_path()).RemoveOld();
  if (newest_.rescue_folder)
    PrintWarning(absl::StrCat(context, ": ", newest_.failure.message(), "; it is in ",
                              newest_.path.string(), " instead"));
  return absl::OkStatus();
}

absl::Status CheckpointManager::Save(int64_t step, const DataPosition& data) {
  if (step == saved_ || (folder_ == nullptr && !needs_all_processes())) return absl::OkStatus();
  if (needs_all_processes()) job_.set_interruptible(false);
  return Record(step, checkpointer_.Save(RequestFor(step, data)));
}

absl::Status CheckpointManager::SaveAfterLeaving(int64_t step, const DataPosition& data,
                                                 bool recorded,
                                                 absl::FunctionRef<bool()> await_others) {
  if (step == saved_ && !data.mendable) return absl::OkStatus();
  SaveRequest request = RequestFor(step, data);
  if (!recorded)
    request.check_path = [] { return absl::DataLossError("the metrics lack that step"); };
  return Record(step, checkpointer_.SaveAfterLeaving(request, await_others));
}

}  // namespace lockstep::runtime
