#include "tools/cli/run.h"

#include <algorithm>
#include <chrono>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/data/output_collector.h"
#include "runtime/io/convert.h"
#include "runtime/job/facts.h"
#include "runtime/plan/access.h"
#include "runtime/plan/plan_file.h"
#include "runtime/plan/version.h"
#include "runtime/session/job_outputs.h"
#include "runtime/session/session.h"
#include "runtime/session/weights.h"
#include "tools/cli/errors.h"
#include "tools/cli/feed.h"
#include "tools/cli/launch.h"
#include "tools/cli/metrics.h"
#include "tools/cli/progress.h"
#include "tools/cli/results_folder.h"
#include "tools/cli/stop_signals.h"

namespace lockstep::cli {
namespace {

using Clock = std::chrono::steady_clock;
using runtime::Invalid;
using runtime::Job;
using runtime::Printable;
using runtime::Session;

absl::StatusOr<int64_t> CountSteps(const RunOptions& options, bool training, int64_t an_epoch) {
  if (!training) {
    if (options.epochs > 1 || options.data_options.shuffle) {
      return Invalid("an evaluation plan reads the data once and in order; leave out ",
                     options.epochs > 1 ? "--epochs" : "--shuffle");
    }
    return std::min(options.steps.value_or(an_epoch), an_epoch);
  }
  if (options.steps) return *options.steps;
  int64_t steps = 0;
  if (__builtin_mul_overflow(options.epochs, an_epoch, &steps)) {
    return Invalid("there are too many epochs to count their steps");
  }
  return steps;
}

// Paths, devices and the timeout may differ among processes. Nothing here may.
absl::Status RequireSameRun(Job& job, const RunOptions& options, const runtime::Plan& plan,
                            const std::optional<runtime::TensorFile>& weights) {
  if (job.processes() == 1) return absl::OkStatus();
  const auto checksum = [](uint64_t value) { return absl::StrFormat("checksum %016x", value); };
  const auto number = [](std::optional<int64_t> value) {
    return value ? absl::StrCat(*value) : "none";
  };
  const runtime::DataOptions& data = options.data_options;
  LOCKSTEP_RETURN_IF_ERROR(runtime::RequireSame(
      job, {{"the release of Lockstep", std::string(runtime::kVersion)},
            {"--data", IsOwnData(options.data) ? "with {rank}" : "without {rank}"}}));
  return runtime::RequireSame(
      job, {{"the plan", checksum(plan.checksum())},
            {"--weights", weights ? checksum(runtime::HashOf(weights->mapping().bytes())) : "none"},
            {"--epochs", number(options.epochs)},
            {"--steps", number(options.steps)},
            {"--batch-size", IsOwnData(options.data) ? "its own" : number(data.batch_size)},
            {"--shuffle", data.shuffle ? "given" : "not given"},
            {"--seed", number(data.seed)},
            {"--split", options.split.empty() ? "none" : options.split}});
}

// One process's part in the steps. Only the first has a folder, and writes anything.
class Runner {
 public:
  Runner(Job& job, Session& session, Feed& feed, ResultsFolder* folder)
      : job_(job),
        session_(session),
        program_(session.program()),
        feed_(feed),
        folder_(folder),
        metrics_(program_) {}

  absl::Status TakeSteps(int64_t steps, const StopSignals& signals) {
    if (!program_.training() && folder_ != nullptr) {
      LOCKSTEP_ASSIGN_OR_RETURN(outputs_, runtime::OutputCollector::Create(
                                              program_, folder_->PathOf(ResultsFolder::kOutputs)));
    }
    feed_.Start(steps);
    Progress progress(std::cerr, StandardErrorIsTerminal(), steps);
    Clock::time_point last_end = Clock::now();
    while (finished_ < steps) {
      LOCKSTEP_RETURN_IF_ERROR(signals.Check());
      LOCKSTEP_RETURN_IF_ERROR(feed_.Step(session_));
      ++finished_;
      LOCKSTEP_ASSIGN_OR_RETURN(std::vector<double> scalars, ReadOutputs());
      if (folder_ == nullptr) continue;

      const Clock::time_point end = Clock::now();
      const StepRecord record{
          .step = finished_,
          .epoch = (finished_ - 1) / feed_.steps_an_epoch() + 1,
          .rows = session_.rows(),
          .seconds = std::chrono::duration<double>(end - std::exchange(last_end, end)).count(),
          .scalars = std::move(scalars)};
      metrics_.Add(record);
      LOCKSTEP_RETURN_IF_ERROR(folder_->AppendMetrics(metrics_.JsonLine(record)));
      progress.Update(record.rows, record.seconds, metrics_.LossOf(record));
    }
    return absl::OkStatus();
  }

  // After steps that failed. Returns a note on what became of the weights, if there is one to make.
  std::string KeepFinishedWork() {
    if (!program_.training() || finished_ == 0 || folder_ == nullptr) return "";
    const std::filesystem::path path = folder_->PathOf(ResultsFolder::kStopped);
    const absl::Status saved =
        session_.states_intact() ? runtime::SaveWeights(session_, path)
                                 : absl::DataLossError("the failed step had begun to change them");
    const std::string fate =
        saved.ok() ? absl::StrCat("are in ", path.string(), "; --weights starts a run from them")
                   : absl::StrCat("could not be kept: ", saved.message());
    return absl::StrCat("\nnote: the weights after step ", finished_, " ", fate);
  }

  // The results are written first, so that no other process can cost them.
  absl::Status Finish() {
    if (folder_ != nullptr) LOCKSTEP_RETURN_IF_ERROR(WriteResults());
    LOCKSTEP_ASSIGN_OR_RETURN(const auto devices, job_.GatherAtFirst(DescribeDevices()));
    if (folder_ == nullptr) return absl::OkStatus();

    const bool training = program_.training();
    const auto result = folder_->PathOf(training ? ResultsFolder::kModel : ResultsFolder::kOutputs);
    std::cerr << absl::StrFormat(
        "%s %s (%s) in %s\n%sWrote %s\n", training ? "Trained" : "Evaluated",
        runtime::CountOf(finished_, training ? "step" : "batch"),
        runtime::CountOf(metrics_.rows(), "row"), FormatDuration(metrics_.seconds()),
        absl::StrJoin(devices, ""), Printable(result.string()));
    if (!training) std::cout << metrics_.Means() << std::flush;
    return absl::OkStatus();
  }

 private:
  // Returns the scalar outputs, and in an evaluation brings all of them to the collector.
  absl::StatusOr<std::vector<double>> ReadOutputs() {
    std::vector<double> scalars;
    for (uint32_t index = 0; index < program_.outputs()->size(); ++index) {
      const plan::Output& output = *program_.outputs()->Get(index);
      const bool scalar = runtime::IsScalar(program_, output);
      if (!scalar && program_.training()) continue;
      LOCKSTEP_ASSIGN_OR_RETURN(runtime::Tensor value, session_.ReadOutput(output));
      if (scalar) scalars.push_back(runtime::FirstElement(value.view()));
      if (program_.training()) continue;
      LOCKSTEP_ASSIGN_OR_RETURN(
          const auto parts,
          runtime::GatherOutput(job_, program_, output, std::move(value), feed_.own_data()));
      if (!outputs_) continue;
      for (const runtime::Tensor& part : parts) {
        LOCKSTEP_RETURN_IF_ERROR(outputs_->Add(index, part.view()));
      }
    }
    return scalars;
  }

  absl::Status WriteResults() {
    if (!outputs_) return runtime::SaveWeights(session_, folder_->PathOf(ResultsFolder::kModel));
    LOCKSTEP_RETURN_IF_ERROR(outputs_->Finish());
    return runtime::WriteFileAtomically(folder_->PathOf(ResultsFolder::kSummary),
                                        metrics_.JsonSummary() + "\n");
  }

  [[nodiscard]] std::string DescribeDevices() const {
    const runtime::Layout& layout = session_.layout();
    const std::string process =
        job_.processes() > 1 ? absl::StrCat("process ", job_.process(), ", ") : "";
    std::string lines;
    for (int rank = 0; rank < layout.ranks(); ++rank) {
      const runtime::MemoryStats& memory = session_.memory(rank);
      absl::StrAppendFormat(&lines, "%s%s: peak memory %s, reserved %s, %s\n", process,
                            layout.DeviceName(rank), runtime::FormatBytes(memory.peak_in_use),
                            runtime::FormatBytes(memory.peak_reserved),
                            runtime::CountOf(layout.ThreadsARank(), "thread"));
    }
    return lines;
  }

  Job& job_;
  Session& session_;
  const plan::Program& program_;
  Feed& feed_;
  ResultsFolder* const folder_;
  int64_t finished_ = 0;
  Metrics metrics_;
  std::optional<runtime::OutputCollector> outputs_;  // in an evaluation
};

// What a run leaves for the report of its failure.
struct Aftermath {
  std::unique_ptr<StopSignals> signals;  // a launcher's SIGTERM must not cut the report short
  std::string note;
};

absl::Status RunInJob(Job& job, const RunOptions& options, Aftermath& aftermath) {
  const bool first = job.process() == 0;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto plan, runtime::Plan::Load(options.plan));
  std::optional<runtime::TensorFile> weights;
  if (options.weights) {
    LOCKSTEP_ASSIGN_OR_RETURN(weights, runtime::TensorFile::Open(*options.weights));
  }
  LOCKSTEP_RETURN_IF_ERROR(RequireSameRun(job, options, plan, weights));
  LOCKSTEP_ASSIGN_OR_RETURN(auto layout, runtime::Layout::Join(job, options.devices, options.split,
                                                               plan.program().target()->backend()));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto feed,
                            Feed::Open(job, plan.program(), options.data, options.data_options));
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t steps,
                            CountSteps(options, plan.program().training(), feed->steps_an_epoch()));
  std::unique_ptr<ResultsFolder> folder;
  if (first) {
    LOCKSTEP_ASSIGN_OR_RETURN(folder, ResultsFolder::Claim(options.out));
  }
  LOCKSTEP_ASSIGN_OR_RETURN(
      const auto session,
      Session::Create(plan, {.layout = std::move(layout),
                             .seed = options.data_options.seed,
                             .job = &job,
                             .timeout = runtime::Seconds(options.timeout_seconds)}));
  if (weights && options.weights) {
    const auto unknown = runtime::LoadWeights(*session, weights->tensors());
    if (!unknown.ok()) return runtime::WithContext(*options.weights, unknown.status());
    if (first && !unknown->empty()) {
      std::cerr << "warning: " << Printable(*options.weights) << ": the plan has no use for "
                << runtime::QuotedList(*unknown) << '\n';
    }
    weights.reset();
  }

  aftermath.signals = std::make_unique<StopSignals>();
  const StopSignals& signals = *aftermath.signals;
  job.InterruptWith([&signals] { return signals.Check(); });
  Runner runner(job, *session, *feed, folder.get());
  absl::Status status = runtime::CatchExceptions([&] { return runner.TakeSteps(steps, signals); });
  if (status.ok()) return runner.Finish();
  job.Leave(status);  // before the save, which may be long
  aftermath.note = runner.KeepFinishedWork();
  return status;
}

}  // namespace

absl::Status Run(const RunOptions& options) {
  const runtime::Seconds timeout(options.timeout_seconds);
  LOCKSTEP_ASSIGN_OR_RETURN(const std::unique_ptr<Job> job, JoinJob(timeout));
  Aftermath aftermath;
  const absl::Status status =
      runtime::CatchExceptions([&] { return RunInJob(*job, options, aftermath); });
  if (status.ok()) return CloseJob(*job, timeout);
  job->Leave(status);
  job->Report([&](const absl::Status& cause) {
    PrintError(absl::StrCat(cause.message(), aftermath.note));
  });
  return {status.code(), ""};
}

}  // namespace lockstep::cli
