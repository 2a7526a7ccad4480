// Writes checkpoints, for the command and for the Python package. Every process of the job makes
// the same calls, and all must see the same folders.
//
// Each process writes its parts into a hidden draft, in the first place that takes them: where the
// checkpoint belongs, and then the rescue folders. The first process then brings them together in
// the first place that takes all, and renames the draft. So a write that fails needs no word
// between the processes, which may have left the job, and a checkpoint that has its name is
// complete.

#ifndef RUNTIME_TRAIN_CHECKPOINTER_H_
#define RUNTIME_TRAIN_CHECKPOINTER_H_

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "runtime/checkpoint/states.h"
#include "runtime/data/cursor.h"
#include "runtime/distributed/job/job.h"
#include "runtime/session/session.h"

namespace lockstep::runtime {

struct SaveRequest {
  int64_t step = 0;
  DataPosition data;
  // An earlier checkpoint there is replaced once the new one is on the disk. Nothing else ever is.
  std::filesystem::path path;
  // What it is called within a rescue folder.
  std::filesystem::path rescue_name;
  // The first process calls these, if they are set. An error sends the checkpoint to a rescue
  // folder.
  std::function<absl::Status()> check_path;
  std::function<absl::Status()> before_publishing;
  Amendments amendments;
};

// Only the first process learns this.
struct SavedCheckpoint {
  std::filesystem::path path;
  // If it is in a rescue folder: which, and why.
  std::optional<std::filesystem::path> rescue_folder;
  absl::Status failure;
};

class Checkpointer {
 public:
  static absl::StatusOr<Checkpointer> Create(Job& job, Session& session, PlanId id = kMainPlan);

  // Unless `needs_all_processes`, only the first works, and only it learns of a failure.
  absl::StatusOr<SavedCheckpoint> Save(const SaveRequest& request);

  // The same in a job that this process has left. `await_others` returns once the other processes
  // have written their parts, or false if it cannot tell.
  absl::StatusOr<SavedCheckpoint> SaveAfterLeaving(const SaveRequest& request,
                                                   absl::FunctionRef<bool()> await_others);

  [[nodiscard]] bool needs_all_processes() const;
  [[nodiscard]] std::span<const std::filesystem::path> rescue_folders() const {
    return rescue_folders_;
  }

 private:
  class Attempt;

  Checkpointer(Job& job, Session& session, PlanId id, std::string run);

  Job& job_;
  Session& session_;
  PlanId id_;
  std::string run_;
  std::vector<std::filesystem::path> rescue_folders_;
};

// Saves at a path that the user chose, for a caller that keeps its own place in the data. Every
// process learns the outcome. If a rescue folder took the checkpoint, the error says which.
absl::Status SaveCheckpoint(Session& session, PlanId id, Job& job,
                            const std::filesystem::path& path, const Amendments& amendments);

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_CHECKPOINTER_H_
