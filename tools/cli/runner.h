// One process's part in the steps of a run. Only the first has a folder, and writes anything but
// its parts of a checkpoint.

#ifndef TOOLS_CLI_RUNNER_H_
#define TOOLS_CLI_RUNNER_H_

#include <optional>
#include "runtime/data/output_collector.h"
#include "tools/cli/checkpointer.h"
#include "tools/cli/feed.h"
#include "tools/cli/metrics.h"
#include "tools/cli/progress.h"
#include "tools/cli/run.h"
#include "tools/cli/stop_signals.h"

namespace lockstep::cli {

class Runner {
 public:
  static constexpr runtime::PlanId kHeldOutPlan = 1;

  // `held_out` feeds that plan of the session, if it has one.
  Runner(const RunOptions& options, runtime::Job& job, runtime::Session& session, Feed& feed,
         Feed* held_out, ResultsFolder* folder, Checkpointer& checkpointer)
      : options_(options),
        job_(job),
        session_(session),
        program_(session.program()),
        feed_(feed),
        held_out_(held_out),
        folder_(folder),
        checkpointer_(checkpointer),
        earlier_(checkpointer.saved()),
        finished_(earlier_),
        metrics_(program_) {}

  absl::Status TakeSteps(const StopSignals& signals);

  // After TakeSteps has succeeded.
  absl::Status Finish();

  // After it has failed, and the job is left. Returns a note on what was kept, if there is one.
  std::string KeepFinishedWork();

 private:
  [[nodiscard]] absl::StatusOr<int64_t> CountSteps() const;
  absl::StatusOr<std::vector<double>> ReadOutputs(runtime::PlanId id);
  absl::Status Evaluate(Progress& progress);
  absl::Status WriteResults();
  absl::Status WriteStoppedWeights();
  [[nodiscard]] std::string DescribeDevices() const;

  const RunOptions& options_;
  runtime::Job& job_;
  runtime::Session& session_;
  const plan::Program& program_;
  Feed& feed_;
  Feed* const held_out_;
  ResultsFolder* const folder_;
  Checkpointer& checkpointer_;
  const int64_t earlier_;  // steps before this run
  int64_t finished_;
  bool recorded_ = true;  // the last step is in the metrics
  Metrics metrics_;
  std::optional<runtime::OutputCollector> outputs_;  // in an evaluation
};

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_RUNNER_H_
