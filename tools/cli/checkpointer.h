// A run's checkpoints, as one process of its job saves and resumes them. Every process makes the
// same calls, and all must see the same folder.
//
// Each process writes its parts in the first place that takes them: the run's folder, and then the
// rescue folders. The first process then brings them together in the first place that takes all.
// So a write that fails needs no word between the processes, which may have left the job.

#ifndef TOOLS_CLI_CHECKPOINTER_H_
#define TOOLS_CLI_CHECKPOINTER_H_

#include <optional>
#include <string>
#include <utility>
#include <vector>
#include "runtime/checkpoint/store.h"
#include "runtime/session/session.h"
#include "tools/cli/feed.h"
#include "tools/cli/results_folder.h"

namespace lockstep::cli {

class Checkpointer {
 public:
  // Only the first process has a `folder`.
  static absl::StatusOr<Checkpointer> Create(runtime::Job& job, runtime::Session& session,
                                             const std::filesystem::path& out,
                                             ResultsFolder* folder);

  // Loads the newest sound checkpoint, if there is one. It changes no file.
  absl::Status Resume(Feed& feed, bool new_data);
  // After that, clears the folder of what came after the checkpoint, for a run up to `last_step`.
  absl::Status Rewind(int64_t last_step);

  // Does nothing if that step is already saved. Unless `needs_all_processes`, only the first works,
  // and only it learns the outcome.
  absl::Status Save(int64_t step, const runtime::DataPosition& data);

  // The same in a job that this process has left. A checkpoint that is not `recorded` in the
  // metrics goes to a rescue folder. `await_others` returns once the other processes have written
  // their parts, or false if it cannot tell.
  absl::Status SaveAfterLeaving(int64_t step, const runtime::DataPosition& data, bool recorded,
                                absl::FunctionRef<bool()> await_others);

  [[nodiscard]] bool needs_all_processes() const;

  // The newest step that this run has saved or resumed from; 0 for none.
  [[nodiscard]] int64_t saved() const { return saved_; }
  [[nodiscard]] std::filesystem::path saved_path() const {
    return StoreAt(saved_in_).PathOf(saved_);
  }
  // The rescue folder that it is in, if it is in one.
  [[nodiscard]] std::optional<std::filesystem::path> rescued_in() const;
  [[nodiscard]] std::span<const std::filesystem::path> rescue_folders() const {
    return std::span(places_).subspan(1);
  }

 private:
  // How far a search among the places has come.
  struct Attempt {
    size_t place = 0;
    absl::Status failure;  // of the first, if that is behind
  };

  Checkpointer(runtime::Job& job, runtime::Session& session, const std::filesystem::path& out,
               ResultsFolder* folder, std::string run);

  [[nodiscard]] runtime::CheckpointStore StoreAt(size_t place) const;
  [[nodiscard]] std::string DraftName(int64_t step) const;
  [[nodiscard]] absl::StatusOr<std::filesystem::path> MakeDraft(size_t place, int64_t step) const;
  [[nodiscard]] std::optional<std::filesystem::path> FindPart(int64_t step, int part) const;
  absl::Status TryPlaces(Attempt& attempt, absl::FunctionRef<absl::Status(size_t)> action) const;
  absl::Status WriteParts(int64_t step, const runtime::DataPosition& data, Attempt& attempt);
  void AwaitParts(int64_t step, runtime::Seconds patience) const;
  [[nodiscard]] absl::Status Assemble(size_t place, int64_t step) const;
  absl::Status Publish(int64_t step, absl::Status written, Attempt attempt);
  void RemoveDrafts(int64_t step) const;

  runtime::Job& job_;
  runtime::Session& session_;
  ResultsFolder* folder_;
  std::string run_;
  std::vector<std::filesystem::path> places_;  // the run's folder, then the rescue folders
  bool had_store_;                             // whether the first had checkpoints/ before this run
  std::optional<runtime::Manifest> resumed_;
  std::vector<std::pair<int64_t, absl::Status>> damaged_;  // steps that Resume passed over
  int64_t saved_ = 0;
  size_t saved_in_ = 0;
};

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_CHECKPOINTER_H_
