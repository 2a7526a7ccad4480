#include "tools/cli/run.h"

#include <algorithm>
#include <chrono>
#include <iostream>

#include "absl/strings/str_format.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/data/output_collector.h"
#include "runtime/data/prefetcher.h"
#include "runtime/io/convert.h"
#include "runtime/plan/access.h"
#include "runtime/plan/plan_file.h"
#include "runtime/session/session.h"
#include "runtime/session/weights.h"
#include "tools/cli/metrics.h"
#include "tools/cli/progress.h"
#include "tools/cli/results_folder.h"
#include "tools/cli/stop_signals.h"

namespace lockstep::cli {
namespace {

using Clock = std::chrono::steady_clock;
using runtime::Invalid;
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

absl::Status LoadWeightsFile(Session& session, const std::string& path) {
  LOCKSTEP_ASSIGN_OR_RETURN(const auto file, runtime::TensorFile::Open(path));
  const auto unknown = runtime::LoadWeights(session, file.tensors());
  if (!unknown.ok()) return runtime::WithContext(path, unknown.status());
  if (!unknown->empty()) {
    std::cerr << "warning: " << Printable(path) << ": the plan has no use for "
              << runtime::QuotedList(*unknown) << '\n';
  }
  return absl::OkStatus();
}

class Runner {
 public:
  Runner(Session& session, ResultsFolder& folder, int64_t steps, int64_t steps_an_epoch)
      : session_(session),
        program_(session.program()),
        folder_(folder),
        steps_(steps),
        steps_an_epoch_(steps_an_epoch),
        metrics_(program_) {}

  absl::Status Run(runtime::Dataset& dataset) {
    if (!program_.training()) {
      LOCKSTEP_ASSIGN_OR_RETURN(outputs_, runtime::OutputCollector::Create(
                                              program_, folder_.PathOf(ResultsFolder::kOutputs)));
    }
    const StopSignals signals;
    const absl::Status status =
        runtime::CatchExceptions([&] { return TakeSteps(dataset, signals); });
    if (!status.ok()) return KeepFinishedWork(status);
    return program_.training() ? FinishTraining() : FinishEvaluation();
  }

 private:
  absl::Status TakeSteps(runtime::Dataset& dataset, const StopSignals& signals) {
    runtime::Prefetcher batches(dataset, 0, steps_);
    Progress progress(std::cerr, StandardErrorIsTerminal(), steps_);
    Clock::time_point last_end = Clock::now();
    while (finished_ < steps_) {
      if (const char* signal = signals.received()) {
        return absl::CancelledError(absl::StrCat("stopped by ", signal));
      }
      const int64_t step = finished_ + 1;
      const absl::StatusOr<runtime::Batch> batch = batches.Next();
      if (!batch.ok()) return runtime::WithContext(absl::StrCat("step ", step), batch.status());
      if (const absl::Status status = session_.Step(batch->contents.tensors); !status.ok()) {
        return runtime::WithContext(absl::StrCat("step ", step, " (", batch->origin, ")"), status);
      }
      finished_ = step;

      LOCKSTEP_ASSIGN_OR_RETURN(std::vector<double> scalars, ReadOutputs());
      const Clock::time_point end = Clock::now();
      const StepRecord record{
          .step = step,
          .epoch = (step - 1) / steps_an_epoch_ + 1,
          .rows = session_.rows(),
          .seconds = std::chrono::duration<double>(end - std::exchange(last_end, end)).count(),
          .scalars = std::move(scalars)};
      metrics_.Add(record);
      LOCKSTEP_RETURN_IF_ERROR(folder_.AppendMetrics(metrics_.JsonLine(record)));
      progress.Update(record.rows, record.seconds, metrics_.LossOf(record));
    }
    return absl::OkStatus();
  }

  // Returns the scalar outputs, and in an evaluation hands all of them to the collector.
  absl::StatusOr<std::vector<double>> ReadOutputs() {
    std::vector<double> scalars;
    for (uint32_t index = 0; index < program_.outputs()->size(); ++index) {
      const plan::Output& output = *program_.outputs()->Get(index);
      const bool scalar = runtime::IsScalar(program_, output);
      if (!scalar && !outputs_) continue;
      LOCKSTEP_ASSIGN_OR_RETURN(const runtime::Tensor value, session_.ReadOutput(output));
      if (scalar) scalars.push_back(runtime::FirstElement(value.view()));
      if (outputs_) LOCKSTEP_RETURN_IF_ERROR(outputs_->Add(index, value.view()));
    }
    return scalars;
  }

  // Returns `cause`, with a note on what became of the weights.
  absl::Status KeepFinishedWork(const absl::Status& cause) {
    if (!program_.training() || finished_ == 0) return cause;
    const std::filesystem::path path = folder_.PathOf(ResultsFolder::kStopped);
    const absl::Status saved =
        session_.states_intact() ? runtime::SaveWeights(session_, path)
                                 : absl::DataLossError("the failed step had begun to change them");
    const std::string fate =
        saved.ok() ? absl::StrCat("are in ", path.string(), "; --weights starts a run from them")
                   : absl::StrCat("could not be kept: ", saved.message());
    return {cause.code(),
            absl::StrCat(cause.message(), "\nnote: the weights after step ", finished_, " ", fate)};
  }

  absl::Status FinishTraining() {
    const std::filesystem::path path = folder_.PathOf(ResultsFolder::kModel);
    LOCKSTEP_RETURN_IF_ERROR(runtime::SaveWeights(session_, path));
    PrintSummary("Trained", "step", path);
    return absl::OkStatus();
  }

  absl::Status FinishEvaluation() {
    if (outputs_) LOCKSTEP_RETURN_IF_ERROR(outputs_->Finish());
    LOCKSTEP_RETURN_IF_ERROR(runtime::WriteFileAtomically(folder_.PathOf(ResultsFolder::kSummary),
                                                          metrics_.JsonSummary() + "\n"));
    PrintSummary("Evaluated", "batch", folder_.PathOf(ResultsFolder::kOutputs));
    std::cout << metrics_.Means() << std::flush;
    return absl::OkStatus();
  }

  void PrintSummary(std::string_view verb, std::string_view unit,
                    const std::filesystem::path& result) const {
    std::cerr << absl::StrFormat("%s %s (%s) in %s\n", verb, runtime::CountOf(finished_, unit),
                                 runtime::CountOf(metrics_.rows(), "row"),
                                 FormatDuration(metrics_.seconds()));
    for (int rank = 0; rank < session_.layout().ranks(); ++rank) {
      const runtime::MemoryStats& memory = session_.memory(rank);
      std::cerr << absl::StrFormat(
          "%s: peak memory %s, reserved %s\n", session_.layout().DeviceName(rank),
          runtime::FormatBytes(memory.peak_in_use), runtime::FormatBytes(memory.peak_reserved));
    }
    std::cerr << "Wrote " << Printable(result.string()) << '\n';
  }

  Session& session_;
  const plan::Program& program_;
  ResultsFolder& folder_;
  const int64_t steps_;
  const int64_t steps_an_epoch_;
  int64_t finished_ = 0;
  Metrics metrics_;
  std::optional<runtime::OutputCollector> outputs_;  // in an evaluation
};

}  // namespace

absl::Status Run(const RunOptions& options) {
  LOCKSTEP_ASSIGN_OR_RETURN(auto layout, runtime::Layout::Parse(options.devices, options.split));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto plan, runtime::Plan::Load(options.plan));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto dataset, runtime::Dataset::Open(options.data, plan.program(),
                                                                       options.data_options));
  const int64_t an_epoch = dataset->batches_an_epoch();
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t steps,
                            CountSteps(options, plan.program().training(), an_epoch));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto folder, ResultsFolder::Claim(options.out));
  LOCKSTEP_ASSIGN_OR_RETURN(
      const auto session,
      Session::Create(plan, {.layout = std::move(layout), .seed = options.data_options.seed}));
  if (options.weights) LOCKSTEP_RETURN_IF_ERROR(LoadWeightsFile(*session, *options.weights));
  return Runner(*session, *folder, steps, an_epoch).Run(*dataset);
}

}  // namespace lockstep::cli
