// A run's checkpoints: where they go, which are kept, and which one the run resumes from. Every
// process of the job makes the same calls.

#ifndef RUNTIME_TRAIN_CHECKPOINT_MANAGER_H_
#define RUNTIME_TRAIN_CHECKPOINT_MANAGER_H_

#include <filesystem>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/checkpoint/format.h"
#include "runtime/checkpoint/store.h"
#include "runtime/train/checkpointer.h"
#include "runtime/train/feed.h"
#include "runtime/train/results_folder.h"

namespace lockstep::runtime {

class CheckpointManager {
 public:
  // Only the first process has a `folder`.
  static absl::StatusOr<CheckpointManager> Create(Job& job, Session& session,
                                                  const std::filesystem::path& out,
                                                  ResultsFolder* folder);

  // Loads the newest sound checkpoint, if there is one. It changes no file.
  absl::Status Resume(Feed& feed, bool new_data);
  // After that, clears the folder of what came after the checkpoint, for a run up to `last_step`.
  absl::Status Rewind(int64_t last_step);

  // Does nothing if that step is already saved. Otherwise it is as Checkpointer::Save.
  absl::Status Save(int64_t step, const DataPosition& data);

  // The same in a job that this process has left. A checkpoint that is not `recorded` in the
  // metrics goes to a rescue folder. `await_others` returns once the other processes have written
  // their parts, or false if it cannot tell.
  absl::Status SaveAfterLeaving(int64_t step, const DataPosition& data, bool recorded,
                                absl::FunctionRef<bool()> await_others);

  [[nodiscard]] bool needs_all_processes() const { return checkpointer_.needs_all_processes(); }
  [[nodiscard]] std::span<const std::filesystem::path> rescue_folders() const {
    return checkpointer_.rescue_folders();
  }

  // The newest step that this run has saved or resumed from; 0 for none.
  [[nodiscard]] int64_t saved() const { return saved_; }
  // Where that checkpoint is.
  [[nodiscard]] const SavedCheckpoint& newest() const { return newest_; }

 private:
  CheckpointManager(Job& job, Session& session, const std::filesystem::path& out,
                    ResultsFolder* folder, Checkpointer checkpointer);

  [[nodiscard]] SaveRequest RequestFor(int64_t step, const DataPosition& data) const;
  absl::Status Record(int64_t step, absl::StatusOr<SavedCheckpoint> saved);

  Job& job_;
  Session& session_;
  ResultsFolder* folder_;
  Checkpointer checkpointer_;
  CheckpointStore store_;
  bool had_store_;  // whether its folder was there before this run
  std::optional<Manifest> resumed_;
  std::vector<std::pair<int64_t, absl::Status>> damaged_;  // steps that Resume passed over
  int64_t saved_ = 0;
  SavedCheckpoint newest_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_CHECKPOINT_MANAGER_H_
