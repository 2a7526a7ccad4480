// One process's part in the steps of a run. Only the first has a folder, and writes anything but
// its parts of a checkpoint.

#ifndef RUNTIME_TRAIN_RUNNER_H_
#define RUNTIME_TRAIN_RUNNER_H_

#include <optional>
#include "runtime/data/output_collector.h"
#include "runtime/distributed/job/launcher.h"
#include "runtime/train/checkpoint_manager.h"
#include "runtime/train/feed.h"
#include "runtime/train/metrics.h"
#include "runtime/train/progress.h"
#include "runtime/train/run.h"
#include "runtime/train/save_clock.h"
#include "runtime/train/stop_signals.h"

namespace lockstep::runtime {

// The steps that a run has yet to take, when it has taken the `earlier` ones.
absl::StatusOr<int64_t> CountSteps(const RunOptions& options, const plan::Program& program,
                                   const Cursor& cursor, int64_t earlier);

class Runner {
 public:
  static constexpr PlanId kHeldOutPlan = 1;

  // `held_out` feeds that plan of the session, if it has one.
  Runner(const RunOptions& options, Job& job, Session& session, Feed& feed, Feed* held_out,
         ResultsFolder* folder, CheckpointManager& checkpoints, const StopSignals& signals)
      : options_(options),
        job_(job),
        session_(session),
        program_(session.program()),
        feed_(feed),
        held_out_(held_out),
        folder_(folder),
        checkpoints_(checkpoints),
        signals_(signals),
        earlier_(checkpoints.saved()),
        finished_(earlier_),
        metrics_(program_) {}

  absl::Status TakeSteps();

  // After TakeSteps has succeeded.
  absl::Status Finish();

  // After either has failed, and the job is left. Returns a note on what was kept, if there is one.
  std::string KeepFinishedWork();

 private:
  [[nodiscard]] bool ExpectsKill() const;
  absl::Status Step(Feed& feed, PlanId id, std::string_view name);
  absl::StatusOr<std::vector<double>> ReadOutputs(PlanId id);
  [[nodiscard]] bool IsEvaluationDue(bool last) const;
  absl::Status MakeUpEvaluation(Progress& progress, bool last);
  absl::Status Evaluate(Progress& progress);
  absl::Status SaveIfDue(SaveClock& clock, Progress& progress);
  absl::Status FinishTraining();
  absl::Status WriteModel();
  absl::Status WriteOutputs();
  absl::Status WriteProfile();
  absl::Status WriteText(std::string_view name, std::string_view text);
  std::string Keep(absl::FunctionRef<bool()> await_others);
  [[nodiscard]] std::string DescribeDevices() const;

  const RunOptions& options_;
  Job& job_;
  Session& session_;
  const plan::Program& program_;
  Feed& feed_;
  Feed* const held_out_;
  ResultsFolder* const folder_;
  CheckpointManager& checkpoints_;
  const StopSignals& signals_;
  const bool launched_ = UnderMpiLauncher();
  const int64_t earlier_;  // steps before this run
  int64_t finished_;
  bool recorded_ = true;      // the last step is in the metrics
  bool step_failed_ = false;  // and not because of a signal
  bool model_written_ = false;
  Metrics metrics_;
  std::optional<OutputCollector> outputs_;  // in an evaluation
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_RUNNER_H_
