#include "tools/cli/runner.h"

#include <chrono>
#include <iostream>
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/checkpoint/states.h"
#include "runtime/io/convert.h"
#include "runtime/session/job_outputs.h"
#include "runtime/session/weights.h"
#include "tools/cli/profile_report.h"

namespace lockstep::cli {
namespace {

using Clock = std::chrono::steady_clock;
using runtime::Invalid;
using runtime::kMainPlan;
using runtime::PlanId;

}  // namespace

absl::StatusOr<int64_t> Runner::CountSteps() const {
  const runtime::Cursor& cursor = feed_.cursor();
  if (!program_.training())
    return std::min(options_.steps.value_or(INT64_MAX), cursor.StepsAnEpoch());
  if (options_.steps) return std::max<int64_t>(0, *options_.steps - earlier_);
  const int64_t later_epochs = options_.epochs - cursor.position().epochs - 1;
  int64_t steps = 0;
  if (later_epochs < 0) return 0;
  if (__builtin_mul_overflow(later_epochs, cursor.StepsAnEpoch(), &steps) || steps > INT64_MAX / 2)
    return Invalid("there are too many epochs to count their steps");
  return steps + cursor.StepsLeftInEpoch();
}

absl::Status Runner::TakeSteps(const StopSignals& signals) {
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t steps, CountSteps());
  if (!program_.training() && folder_ != nullptr) {
    LOCKSTEP_ASSIGN_OR_RETURN(outputs_, runtime::OutputCollector::Create(
                                            program_, folder_->PathOf(ResultsFolder::kOutputs)));
  }
  feed_.Start(steps);
  Progress progress(std::cerr, StandardErrorIsTerminal(), steps, earlier_);
  Clock::time_point last_end = Clock::now();
  while (finished_ < earlier_ + steps) {
    LOCKSTEP_RETURN_IF_ERROR(signals.Check());
    const int64_t epoch = feed_.cursor().position().epochs + 1;
    LOCKSTEP_RETURN_IF_ERROR(feed_.Step(session_, kMainPlan, absl::StrCat("step ", finished_ + 1)));
    ++finished_;
    recorded_ = false;
    LOCKSTEP_ASSIGN_OR_RETURN(std::vector<double> scalars, ReadOutputs(kMainPlan));
    if (folder_ != nullptr) {
      const Clock::time_point end = Clock::now();
      const StepRecord record{
          .step = finished_,
          .epoch = epoch,
          .rows = session_.rows(),
          .seconds = std::chrono::duration<double>(end - std::exchange(last_end, end)).count(),
          .scalars = std::move(scalars)};
      metrics_.Add(record);
      LOCKSTEP_RETURN_IF_ERROR(folder_->AppendMetrics(metrics_.JsonLine(record)));
      if (program_.training())
        LOCKSTEP_RETURN_IF_ERROR(folder_->AppendScalars(finished_, metrics_.Scalars(record)));
      progress.Update(record.rows, record.seconds, metrics_.LossOf(record));
    }
    recorded_ = true;

    const bool last = finished_ == earlier_ + steps;
    const auto is_due = [&](std::optional<int64_t> every) {
      return every && finished_ % *every == 0;
    };
    const bool epoch_ended = feed_.cursor().position().epochs == epoch;
    if (held_out_ != nullptr &&
        (last || (options_.eval_every ? is_due(options_.eval_every) : epoch_ended))) {
      LOCKSTEP_RETURN_IF_ERROR(Evaluate(progress));
    }
    if (is_due(options_.checkpoint_every) ||
        (last && (options_.checkpoint_every || options_.resume))) {
      LOCKSTEP_RETURN_IF_ERROR(checkpointer_.Save(finished_, feed_.cursor().position()));
    }
  }
  return absl::OkStatus();
}

// A signal waits for its end, so that a resumed run lacks none.
absl::Status Runner::Evaluate(Progress& progress) {
  Metrics metrics(session_.program(kHeldOutPlan));
  held_out_->cursor().Rewind();
  const int64_t batches = held_out_->cursor().StepsAnEpoch();
  held_out_->Start(batches);
  for (int64_t batch = 1; batch <= batches; ++batch) {
    LOCKSTEP_RETURN_IF_ERROR(
        held_out_->Step(session_, kHeldOutPlan, absl::StrCat("evaluation after step ", finished_)));
    LOCKSTEP_ASSIGN_OR_RETURN(std::vector<double> scalars, ReadOutputs(kHeldOutPlan));
    metrics.Add({.rows = session_.rows(), .scalars = std::move(scalars)});
  }
  if (folder_ == nullptr) return absl::OkStatus();
  progress.Remark(absl::StrCat(
      "evaluation after step ", finished_, "  ",
      absl::StrReplaceAll(absl::StripTrailingAsciiWhitespace(metrics.Means()), {{"\n", "  "}})));
  LOCKSTEP_RETURN_IF_ERROR(folder_->AppendScalars(finished_, metrics.MeanScalars()));
  return folder_->AppendEvaluation(metrics.JsonSummary(finished_));
}

// Returns the scalar outputs. In a run that only evaluates, it brings all of them to the collector.
absl::StatusOr<std::vector<double>> Runner::ReadOutputs(PlanId id) {
  const plan::Program& program = session_.program(id);
  std::vector<double> scalars;
  for (uint32_t index = 0; index < program.outputs()->size(); ++index) {
    const plan::Output& output = *program.outputs()->Get(index);
    const bool scalar = runtime::IsScalar(program, output);
    if (!scalar && program_.training()) continue;
    LOCKSTEP_ASSIGN_OR_RETURN(runtime::Tensor value, session_.ReadOutput(output));
    if (scalar) scalars.push_back(runtime::FirstElement(value.view()));
    if (program_.training()) continue;
    LOCKSTEP_ASSIGN_OR_RETURN(
        const auto parts,
        runtime::GatherOutput(job_, program, output, std::move(value), feed_.own_data()));
    if (!outputs_) continue;
    for (const runtime::Tensor& part : parts)
      LOCKSTEP_RETURN_IF_ERROR(outputs_->Add(index, part.view()));
  }
  return scalars;
}

std::string Runner::KeepFinishedWork() {
  if (!program_.training() || finished_ == earlier_) return "";
  const bool whole =
      session_.CheckStatesIntact().ok() && session_.CountSteps().value_or(finished_) == finished_;
  const absl::Status spoilt =
      whole ? absl::OkStatus() : absl::DataLossError("the failed step had begun to change them");
  if (whole && recorded_)
    checkpointer_.SaveAfterLeaving(finished_, feed_.cursor().position()).IgnoreError();
  if (folder_ == nullptr) return "";
  const absl::Status saved = whole ? WriteStoppedWeights() : spoilt;
  std::string note = absl::StrCat(
      "\nnote: the weights after step ", finished_, " ",
      saved.ok() ? absl::StrCat("are in ", folder_->PathOf(ResultsFolder::kStopped).string())
                 : absl::StrCat("could not be kept: ", saved.message()));
  if (checkpointer_.saved() > 0)
    absl::StrAppend(&note, "\nnote: --resume goes on from the checkpoint of step ",
                    checkpointer_.saved());
  return note;
}

// What other processes hold of the weights can by now only come from the checkpoint.
absl::Status Runner::WriteStoppedWeights() {
  const std::filesystem::path path = folder_->PathOf(ResultsFolder::kStopped);
  absl::Status direct = runtime::SaveWeights(session_, path);
  if (!absl::IsFailedPrecondition(direct) || checkpointer_.saved() != finished_) return direct;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto checkpoint,
                            runtime::Checkpoint::Open(checkpointer_.PathOf(finished_)));
  return runtime::ExportWeights(program_, checkpoint, path);
}

absl::Status Runner::WriteResults() {
  if (program_.training()) {
    LOCKSTEP_RETURN_IF_ERROR(runtime::SaveWeights(
        session_, job_, std::filesystem::path(options_.out) / ResultsFolder::kModel));
    std::error_code ignored;
    if (folder_ != nullptr)
      std::filesystem::remove(folder_->PathOf(ResultsFolder::kStopped), ignored);
    return absl::OkStatus();
  }
  if (!outputs_) return absl::OkStatus();
  LOCKSTEP_RETURN_IF_ERROR(outputs_->Finish());
  return runtime::WriteFileAtomically(folder_->PathOf(ResultsFolder::kSummary),
                                      metrics_.JsonSummary() + "\n");
}

// The results are written first, so that no other process can cost them.
absl::Status Runner::Finish() {
  LOCKSTEP_RETURN_IF_ERROR(WriteResults());
  LOCKSTEP_ASSIGN_OR_RETURN(const auto devices, job_.GatherAtFirst(DescribeDevices()));
  if (folder_ == nullptr) return absl::OkStatus();
  if (options_.profile) {
    LOCKSTEP_RETURN_IF_ERROR(runtime::WriteFileAtomically(folder_->PathOf(ResultsFolder::kProfile),
                                                          ProfileTables(session_)));
    LOCKSTEP_RETURN_IF_ERROR(runtime::WriteFileAtomically(folder_->PathOf(ResultsFolder::kTrace),
                                                          ProfileTrace(session_)));
  }
  const bool training = program_.training();
  const auto result = folder_->PathOf(training ? ResultsFolder::kModel : ResultsFolder::kOutputs);
  std::cerr << absl::StrFormat("%s %s (%s) in %s\n%sWrote %s\n", training ? "Trained" : "Evaluated",
                               runtime::CountOf(finished_ - earlier_, training ? "step" : "batch"),
                               runtime::CountOf(metrics_.rows(), "row"),
                               FormatDuration(metrics_.seconds()), absl::StrJoin(devices, ""),
                               runtime::Printable(result.string()));
  if (!training) std::cout << metrics_.Means() << std::flush;
  return absl::OkStatus();
}

std::string Runner::DescribeDevices() const {
  const runtime::Layout& layout = session_.layout();
  const std::string process =
      job_.processes() > 1 ? absl::StrCat("process ", job_.process(), ", ") : "";
  const std::string threads = layout.backend() == plan::Backend::Cpu
                                  ? ", " + runtime::CountOf(layout.ThreadsARank(), "thread")
                                  : "";
  std::string lines;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    const runtime::MemoryStats& memory = session_.memory(rank);
    absl::StrAppendFormat(&lines, "%s%s: peak memory %s, reserved %s%s\n", process,
                          layout.DeviceName(rank), runtime::FormatBytes(memory.peak_in_use),
                          runtime::FormatBytes(memory.peak_reserved), threads);
  }
  return lines;
}

}  // namespace lockstep::cli
