// A run's checkpoints, as one process of its job saves and resumes them. Every process makes the
// same calls, and all must see the same folder.

#ifndef TOOLS_CLI_CHECKPOINTER_H_
#define TOOLS_CLI_CHECKPOINTER_H_

#include <string>
#include "runtime/checkpoint/store.h"
#include "runtime/data/cursor.h"
#include "runtime/session/session.h"
#include "tools/cli/results_folder.h"

namespace lockstep::cli {

class Checkpointer {
 public:
  // Only the first process has a `folder`.
  static absl::StatusOr<Checkpointer> Create(runtime::Job& job, runtime::Session& session,
                                             const std::filesystem::path& out,
                                             ResultsFolder* folder);

  // Loads the newest sound checkpoint, and returns its step; 0 if there is none.
  absl::StatusOr<int64_t> Resume(runtime::Cursor& cursor);

  // Does nothing if that step is already saved.
  absl::Status Save(int64_t step, const runtime::DataPosition& data);
  // The same in a job that this process has left. Only the first learns whether it worked.
  absl::Status SaveAfterLeaving(int64_t step, const runtime::DataPosition& data);

  // The newest step that this run has saved or resumed from; 0 for none.
  [[nodiscard]] int64_t saved() const { return saved_; }
  [[nodiscard]] std::filesystem::path PathOf(int64_t step) const { return store_.PathOf(step); }

 private:
  Checkpointer(runtime::Job& job, runtime::Session& session, const std::filesystem::path& out,
               ResultsFolder* folder, std::string run)
      : job_(job),
        session_(session),
        folder_(folder),
        store_(out / ResultsFolder::kCheckpoints),
        run_(std::move(run)) {}

  [[nodiscard]] std::string DraftName(int64_t step) const;
  absl::Status WriteParts(int64_t step, const runtime::DataPosition& data);
  absl::Status Publish(int64_t step, absl::Status written);

  runtime::Job& job_;
  runtime::Session& session_;
  ResultsFolder* folder_;
  runtime::CheckpointStore store_;
  std::string run_;
  int64_t saved_ = 0;
};

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_CHECKPOINTER_H_
