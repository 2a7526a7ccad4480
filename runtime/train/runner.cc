#include "runtime/train/runner.h"

#include <algorithm>
#include <chrono>
#include <iostream>
#include <tuple>
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "runtime/base/messages.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/checkpoint/states.h"
#include "runtime/checkpoint/weight_shards.h"
#include "runtime/io/convert.h"
#include "runtime/report/profile_report.h"
#include "runtime/session/job_outputs.h"
#include "runtime/session/weights.h"
#include "runtime/train/detach.h"
#include "runtime/train/weights_file.h"

namespace lockstep::runtime {
namespace {

using Clock = std::chrono::steady_clock;

// For the processes that wait while the first writes.
std::optional<Job::Patience> PatienceWithFirst(Job& job) {
  if (job.process() == 0) return std::nullopt;
  return std::optional<Job::Patience>(std::in_place, job);
}

}  // namespace

absl::StatusOr<int64_t> CountSteps(const RunOptions& options, const plan::Program& program,
                                   const Cursor& cursor, int64_t earlier) {
  if (!program.training())
    return std::min(options.steps.value_or(INT64_MAX), cursor.StepsAnEpoch());
  if (options.steps) return std::max<int64_t>(0, *options.steps - earlier);
  const int64_t later_epochs = options.epochs - cursor.position().epochs - 1;
  int64_t steps = 0;
  if (later_epochs < 0) return 0;
  if (__builtin_mul_overflow(later_epochs, cursor.StepsAnEpoch(), &steps) || steps > INT64_MAX / 2)
    return Invalid("there are too many epochs to count their steps");
  return steps + cursor.StepsLeftInEpoch();
}

// Whether a stop signal may be followed by SIGKILL at once, and something can be done about it: a
// step on CPUs can be given up, and a forked child can read their memory.
bool Runner::ExpectsKill() const {
  return launched_ && session_.assignment().backend() == plan::Backend::Cpu;
}

absl::Status Runner::Step(Feed& feed, PlanId id, std::string_view name) {
  LOCKSTEP_RETURN_IF_ERROR(signals_.Check());
  absl::Status status =
      feed.Step(session_, id, name, ExpectsKill() ? &signals_.arrived() : nullptr);
  // The session does not know which signal it was.
  if (absl::IsCancelled(status) && signals_.arrived()) return signals_.Check();
  step_failed_ = !status.ok() && id == kMainPlan;
  return status;
}

absl::Status Runner::TakeSteps() {
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t steps,
                            CountSteps(options_, program_, feed_.cursor(), earlier_));
  if (!program_.training() && folder_ != nullptr) {
    LOCKSTEP_ASSIGN_OR_RETURN(
        outputs_, OutputCollector::Create(program_, folder_->PathOf(ResultsFolder::kOutputs)));
  }
  feed_.Start(steps);
  Progress progress(std::cerr, StandardErrorIsTerminal(), steps, earlier_);
  LOCKSTEP_RETURN_IF_ERROR(MakeUpEvaluation(progress, steps == 0));
  SaveClock clock(job_, options_.checkpoint_seconds);
  Clock::time_point last_end = Clock::now();
  while (finished_ < earlier_ + steps) {
    const int64_t epoch = feed_.cursor().position().epochs + 1;
    LOCKSTEP_RETURN_IF_ERROR(Step(feed_, kMainPlan, absl::StrCat("step ", finished_ + 1)));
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
      recorded_ = true;
      if (program_.training())
        LOCKSTEP_RETURN_IF_ERROR(folder_->AppendScalars(finished_, metrics_.Scalars(record)));
      progress.Update(record.rows, record.seconds, metrics_.LossOf(record));
    }
    recorded_ = true;

    const bool last = finished_ == earlier_ + steps;
    if (IsEvaluationDue(last)) LOCKSTEP_RETURN_IF_ERROR(Evaluate(progress));
    if (program_.training() && !last) LOCKSTEP_RETURN_IF_ERROR(SaveIfDue(clock, progress));
  }
  return absl::OkStatus();
}

absl::Status Runner::SaveIfDue(SaveClock& clock, Progress& progress) {
  const bool asked = options_.checkpoint_every && finished_ % *options_.checkpoint_every == 0;
  LOCKSTEP_ASSIGN_OR_RETURN(const bool late, clock.IsDue());
  if (!asked && !late) return absl::OkStatus();
  const Clock::time_point began = Clock::now();
  absl::Status saved = checkpoints_.Save(finished_, feed_.cursor().position());
  clock.Restart(began);
  if (!saved.ok() && !asked) {
    // To stop now would lose the weights, and a later save may work.
    if (folder_ != nullptr) progress.Remark("warning: " + Printable(saved.message()));
    saved = absl::OkStatus();
  }
  LOCKSTEP_RETURN_IF_ERROR(saved);
  const auto patience = PatienceWithFirst(job_);
  job_.set_interruptible(true);
  return job_.ShareWords({}).status();
}

bool Runner::IsEvaluationDue(bool last) const {
  if (held_out_ == nullptr || finished_ == 0) return false;
  if (last) return true;
  if (options_.eval_every) return finished_ % *options_.eval_every == 0;
  return std::ranges::all_of(feed_.cursor().position().sources,
                             [](const auto& source) { return source.taken == 0; });
}

// The run that is resumed may have been stopped in the middle of one.
absl::Status Runner::MakeUpEvaluation(Progress& progress, bool last) {
  if (!IsEvaluationDue(last)) return absl::OkStatus();
  const int64_t own = folder_ != nullptr ? folder_->evaluated() : 0;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto evaluated, job_.ShareWords({&own, 1}));
  return evaluated[0][0] == finished_ ? absl::OkStatus() : Evaluate(progress);
}

absl::Status Runner::Evaluate(Progress& progress) {
  Metrics metrics(session_.program(kHeldOutPlan));
  held_out_->cursor().Rewind();
  const int64_t batches = held_out_->cursor().StepsAnEpoch();
  held_out_->Start(batches);
  for (int64_t batch = 1; batch <= batches; ++batch) {
    LOCKSTEP_RETURN_IF_ERROR(
        Step(*held_out_, kHeldOutPlan, absl::StrCat("evaluation after step ", finished_)));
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
    const bool scalar = IsScalar(program, output);
    if (!scalar && program_.training()) continue;
    LOCKSTEP_ASSIGN_OR_RETURN(Tensor value, session_.ReadOutput(output));
    if (scalar) scalars.push_back(FirstElement(value.view()));
    if (program_.training()) continue;
    LOCKSTEP_ASSIGN_OR_RETURN(
        const auto parts, GatherOutput(job_, program, output, std::move(value), feed_.own_data()));
    if (!outputs_) continue;
    for (const Tensor& part : parts) LOCKSTEP_RETURN_IF_ERROR(outputs_->Add(index, part.view()));
  }
  return scalars;
}

std::string Runner::KeepFinishedWork() {
  const bool together = checkpoints_.needs_all_processes();
  if (!program_.training() || finished_ == earlier_ || model_written_ ||
      (folder_ == nullptr && !together)) {
    return "";
  }
  const auto await_others = [&] {
    if (folder_ != nullptr && together) std::ignore = job_.AwaitOthers();
    return true;
  };
  std::optional<std::string> note;
  if (ExpectsKill())
    note = RunDetached([&](AwaitParent await) { return Keep(await); }, await_others);
  return note ? *note : Keep(await_others);
}

// The weights go first if they can, since they are the smaller and the time may be short.
std::string Runner::Keep(absl::FunctionRef<bool()> await_others) {
  WrittenWeights weights{{}, absl::DataLossError("the failed step had begun to change them")};
  absl::Status saved;
  if (session_.CheckStatesIntact().ok() && session_.CountSteps().value_or(finished_) == finished_) {
    const auto write = [&] {
      return WriteWeightsFile(session_, checkpoints_, *folder_, ResultsFolder::kStopped);
    };
    const bool held = HoldsAllWeights(session_);
    if (folder_ != nullptr && held) weights = write();
    saved = checkpoints_.SaveAfterLeaving(
        finished_, step_failed_ ? feed_.MendablePosition() : feed_.cursor().position(), recorded_,
        await_others);
    if (folder_ != nullptr && !held) weights = saved.ok() ? write() : WrittenWeights{{}, saved};
  }
  if (folder_ == nullptr) return "";

  std::string note =
      absl::StrCat("\nnote: the weights after step ", finished_, " ",
                   weights.path.empty() ? "could not be kept" : "are in ", weights.path.string());
  if (!weights.failure.ok()) absl::StrAppend(&note, " (", weights.failure.message(), ")");
  if (!saved.ok() && saved != weights.failure) absl::StrAppend(&note, "\nnote: ", saved.message());
  if (checkpoints_.saved() > 0) {
    const std::optional<std::filesystem::path> rescue = checkpoints_.newest().rescue_folder;
    absl::StrAppend(&note, "\nnote: --resume", rescue ? " with --out " + rescue->string() : "",
                    " goes on from the checkpoint of step ", checkpoints_.saved());
  }
  return note;
}

absl::Status Runner::WriteModel() {
  constexpr std::string_view kModel = ResultsFolder::kModel;
  if (options_.max_shard_bytes) {
    constexpr std::string_view kShards = ResultsFolder::kShards;
    LOCKSTEP_RETURN_IF_ERROR(SaveWeightShards(
        session_, job_, std::filesystem::path(options_.out) / kShards, *options_.max_shard_bytes,
        [&] { return folder_->CheckWritable(kShards); }));
  } else if (!HoldsAllWeights(session_) && checkpoints_.saved() != finished_) {
    // No place took the checkpoint, but the others can still send their shards.
    if (folder_ != nullptr) LOCKSTEP_RETURN_IF_ERROR(folder_->CheckWritable(kModel));
    LOCKSTEP_RETURN_IF_ERROR(
        SaveWeights(session_, job_, std::filesystem::path(options_.out) / kModel));
  } else if (folder_ != nullptr) {
    const auto [path, failure] = WriteWeightsFile(session_, checkpoints_, *folder_, kModel);
    if (path.empty()) return failure;
    model_written_ = true;
    if (!failure.ok()) {
      return {failure.code(), absl::StrCat(failure.message(), "\nnote: the trained weights are in ",
                                           path.string(), " instead")};
    }
  }
  model_written_ = true;
  return absl::OkStatus();
}

absl::Status Runner::FinishTraining() {
  absl::Status saved = checkpoints_.Save(finished_, feed_.cursor().position());
  LOCKSTEP_RETURN_IF_ERROR(WriteModel());
  if (folder_ == nullptr) return absl::OkStatus();
  if (KeepsAverages(program_)) {
    // Under ZeRO only the checkpoint has them whole.
    LOCKSTEP_RETURN_IF_ERROR(saved);
    LOCKSTEP_ASSIGN_OR_RETURN(const auto checkpoint, Checkpoint::Open(checkpoints_.newest().path));
    LOCKSTEP_RETURN_IF_ERROR(folder_->CheckWritable(ResultsFolder::kAverages));
    LOCKSTEP_RETURN_IF_ERROR(ExportWeights(
        program_, checkpoint, folder_->PathOf(ResultsFolder::kAverages), /*averaged=*/true));
  }
  // The model supersedes the stopped weights, but the same command may need them again.
  std::error_code ignored;
  const std::filesystem::path stopped = folder_->PathOf(ResultsFolder::kStopped);
  const bool given = std::ranges::any_of(options_.weights, [&](const std::string& path) {
    return std::filesystem::equivalent(stopped, path, ignored);
  });
  if (!given && folder_->CheckWritable(ResultsFolder::kStopped).ok())
    std::filesystem::remove(stopped, ignored);
  if (saved.ok() || options_.checkpoint_every || options_.resume) return saved;
  PrintWarning(saved.message());
  return absl::OkStatus();
}

absl::Status Runner::WriteText(std::string_view name, std::string_view text) {
  LOCKSTEP_RETURN_IF_ERROR(folder_->CheckWritable(name));
  return WriteFileAtomically(folder_->PathOf(name), text);
}

absl::Status Runner::WriteOutputs() {
  if (!outputs_) return absl::OkStatus();
  LOCKSTEP_RETURN_IF_ERROR(folder_->CheckWritable(ResultsFolder::kOutputs));
  LOCKSTEP_RETURN_IF_ERROR(outputs_->Finish());
  return WriteText(ResultsFolder::kSummary, metrics_.JsonSummary() + "\n");
}

// A process that was not given --profile has nothing to add, but must take part.
absl::Status Runner::WriteProfile() {
  const bool profiled = options_.profile && finished_ > earlier_;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto tables,
                            job_.GatherAtFirst(profiled ? ProfileTables(session_) : ""));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto events,
                            job_.GatherAtFirst(profiled ? ProfileEvents(session_) : ""));
  if (folder_ == nullptr || !profiled) return absl::OkStatus();
  LOCKSTEP_RETURN_IF_ERROR(WriteText(ResultsFolder::kProfile, absl::StrJoin(tables, "")));
  return WriteText(ResultsFolder::kTrace, ProfileTrace(session_, events));
}

// The results are written first, so that no other process can cost them.
absl::Status Runner::Finish() {
  const auto patience = PatienceWithFirst(job_);
  LOCKSTEP_RETURN_IF_ERROR(program_.training() ? FinishTraining() : WriteOutputs());
  LOCKSTEP_ASSIGN_OR_RETURN(const auto devices, job_.GatherAtFirst(DescribeDevices()));
  LOCKSTEP_RETURN_IF_ERROR(WriteProfile());
  if (folder_ == nullptr) return absl::OkStatus();
  const bool training = program_.training();
  const auto weights = options_.max_shard_bytes ? ResultsFolder::kShards : ResultsFolder::kModel;
  const auto result = folder_->PathOf(training ? weights : ResultsFolder::kOutputs);
  std::cerr << absl::StrFormat("%s %s (%s) in %s\n%sWrote %s\n", training ? "Trained" : "Evaluated",
                               CountOf(finished_ - earlier_, training ? "step" : "batch"),
                               CountOf(metrics_.rows(), "row"), FormatDuration(metrics_.seconds()),
                               absl::StrJoin(devices, ""), Printable(result.string()));
  if (!training) std::cout << metrics_.Means() << std::flush;
  return absl::OkStatus();
}

std::string Runner::DescribeDevices() const {
  const DeviceAssignment& assignment = session_.assignment();
  const std::string process =
      job_.processes() > 1 ? absl::StrCat("process ", job_.process(), ", ") : "";
  const std::string threads = assignment.backend() == plan::Backend::Cpu
                                  ? ", " + CountOf(assignment.ThreadsARank(), "thread")
                                  : "";
  std::string lines;
  for (int rank = 0; rank < assignment.ranks(); ++rank) {
    const MemoryStats& memory = session_.memory(rank);
    absl::StrAppendFormat(&lines, "%s%s: peak memory %s, reserved %s%s\n", process,
                          assignment.DeviceName(rank), FormatBytes(memory.peak_in_use),
                          FormatBytes(memory.peak_reserved), threads);
  }
  return lines;
}

}  // namespace lockstep::runtime
