#include "runtime/train/run.h"

#include <csignal>
#include <functional>
#include <iostream>
#include "absl/strings/str_format.h"
#include "runtime/base/messages.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/distributed/job/facts.h"
#include "runtime/distributed/job/join.h"
#include "runtime/io/weight_files.h"
#include "runtime/plan/stages.h"
#include "runtime/plan/version.h"
#include "runtime/session/choose_mesh.h"
#include "runtime/session/weights.h"
#include "runtime/train/runner.h"

namespace lockstep::runtime {
namespace {

// The files that a run reads as it starts.
struct Sources {
  Plan plan;
  MeshShape replica;
  std::optional<Plan> evaluation;
  std::optional<WeightFiles> weights;
};

absl::StatusOr<Sources> OpenSources(const RunOptions& options) {
  LOCKSTEP_ASSIGN_OR_RETURN(Plan plan, Plan::Load(options.plan));
  Sources sources{std::move(plan)};
  const plan::Program& program = sources.plan.program();
  LOCKSTEP_ASSIGN_OR_RETURN(sources.replica, ChooseMesh(program, options.mesh));
  for (const plan::State* state : *program.states()) {
    if (!state->lacks_value()) continue;
    return Invalid(options.plan, " is a Python trainer's plan, and lacks the value of ",
                   QuotedList(TextsOf(state->names())),
                   "; compile an archive from lockstep.export");
  }
  if (!program.training()) {
    for (const auto& [given, flag] :
         {std::pair(options.epochs > 1, "--epochs"),
          std::pair(options.data_options.shuffle, "--shuffle"),
          std::pair(options.resume, "--resume"),
          std::pair(options.checkpoint_every.has_value(), "--checkpoint-every"),
          std::pair(options.checkpoint_seconds.has_value(), "--checkpoint-seconds"),
          std::pair(!options.eval_plan.empty(), "--eval-plan")}) {
      if (given)
        return Invalid("an evaluation plan reads the data once and in order; leave out ", flag);
    }
    if (options.max_shard_bytes)
      return Invalid("an evaluation plan writes no weights; leave out --max-shard-size");
  }
  if (!options.eval_plan.empty()) {
    LOCKSTEP_ASSIGN_OR_RETURN(sources.evaluation, Plan::Load(options.eval_plan));
    if (sources.evaluation->program().training())
      return Invalid(options.eval_plan, " is a training plan; compile it with --eval");
    if (sources.evaluation->program().target()->backend() != program.target()->backend()) {
      return Invalid(options.eval_plan, " was compiled for another --target than ", options.plan);
    }
  }
  if (!options.weights.empty()) {
    const std::set<std::string> names = WeightNames(program);
    const auto used = [&](const std::string& name) { return names.contains(name); };
    LOCKSTEP_ASSIGN_OR_RETURN(sources.weights, WeightFiles::Open(options.weights, used));
  }
  return sources;
}

// A process reads only its own share of a divided weight, so it only samples the rest.
uint64_t ChecksumOfWeights(const Sources& sources) {
  std::set<std::string_view> divided;
  for (const plan::State* state : *sources.plan.program().states()) {
    if (!IsDivided(*state)) continue;
    for (const flatbuffers::String* name : *state->names()) divided.insert(TextOf(name));
  }
  return sources.weights->Checksum([&](const std::string& name) { return divided.contains(name); });
}

// Paths, devices and the limits may differ among processes. Nothing here may.
absl::Status RequireSameRun(Job& job, const RunOptions& options, const Sources& sources) {
  if (job.processes() == 1) return absl::OkStatus();
  const auto checksum = [](uint64_t value) { return absl::StrFormat("checksum %016x", value); };
  const auto number = [](std::optional<int64_t> value) {
    return value ? absl::StrCat(*value) : "none";
  };
  const auto ownership = [](std::string_view path) {
    return IsOwnData(path) ? "with {rank}" : "without {rank}";
  };
  const DataOptions& data = options.data_options;
  LOCKSTEP_RETURN_IF_ERROR(RequireSame(job, {{"the release of Lockstep", std::string(kVersion)},
                                             {"--data", ownership(options.data)},
                                             {"--eval-data", ownership(options.eval_data)}}));
  return RequireSame(
      job, {{"the plan", checksum(sources.plan.checksum())},
            {"--eval-plan", sources.evaluation ? checksum(sources.evaluation->checksum()) : "none"},
            {"--weights", sources.weights ? checksum(ChecksumOfWeights(sources)) : "none"},
            {"--epochs", number(options.epochs)},
            {"--steps", number(options.steps)},
            {"--batch-size", IsOwnData(options.data) ? "its own" : number(data.batch_size)},
            {"--shuffle", data.shuffle ? "given" : "not given"},
            {"--seed", number(data.seed)},
            {"--mesh", FormatReplica(sources.replica)},
            {"--split", options.split.empty() ? "none" : options.split},
            {"--checkpoint-every", number(options.checkpoint_every)},
            {"--checkpoint-seconds", number(options.checkpoint_seconds)},
            {"--max-shard-size", number(options.max_shard_bytes)},
            {"--new-data", options.new_data ? "given" : "not given"},
            {"--resume", options.resume ? "given" : "not given"},
            {"--eval-every", number(options.eval_every)}});
}

absl::StatusOr<std::unique_ptr<Feed>> OpenHeldOut(Job& job, const RunOptions& options,
                                                  const Sources& sources) {
  if (!sources.evaluation) return nullptr;
  std::error_code ignored;
  const bool inherits = !options.eval_batch_size &&
                        !std::filesystem::is_directory(OwnPath(options.eval_data, job), ignored);
  return Feed::Open(
      job, sources.evaluation->program(), options.eval_data,
      {.batch_size = inherits ? options.data_options.batch_size : options.eval_batch_size,
       .batch_size_flag = "--eval-batch-size"});
}

absl::Status AddEvaluation(Session& session, const Plan& plan, int64_t seed) {
  LOCKSTEP_ASSIGN_OR_RETURN(const StateAliases aliases,
                            AliasesByName(plan.program(), session.program()));
  return session.Add(plan, aliases, seed).status();
}

absl::Status LoadGivenWeights(Session& session, const std::string& path, const WeightFiles& file,
                              bool warn) {
  const auto unknown =
      LoadWeights(session, file.tensors(), std::bind_front(&WeightFiles::Evict, &file));
  LOCKSTEP_RETURN_IF_ERROR(file.CheckUnchanged());
  if (!unknown.ok()) return WithContext(path, unknown.status());
  if (warn && !unknown->empty())
    PrintWarning(absl::StrCat(path, ": the plan has no use for ", QuotedList(*unknown)));
  return absl::OkStatus();
}

// What a run leaves for the report of its failure.
struct Aftermath {
  std::unique_ptr<StopSignals> signals;  // a launcher's SIGTERM must not cut the report short
  std::string note;
};

absl::Status RunInJob(Job& job, const RunOptions& options, Aftermath& aftermath) {
  const bool first = job.process() == 0;
  LOCKSTEP_ASSIGN_OR_RETURN(Sources sources, OpenSources(options));
  const plan::Program& program = sources.plan.program();
  LOCKSTEP_RETURN_IF_ERROR(RequireSameRun(job, options, sources));
  LOCKSTEP_ASSIGN_OR_RETURN(auto assignment,
                            DeviceAssignment::Join(job, options.devices, options.split,
                                                   program.target()->backend(), sources.replica));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto feed,
                            Feed::Open(job, program, options.data, options.data_options));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto held_out, OpenHeldOut(job, options, sources));
  std::unique_ptr<ResultsFolder> folder;
  if (first) {
    LOCKSTEP_ASSIGN_OR_RETURN(folder,
                              ResultsFolder::Claim(options.out, options.resume, options.profile,
                                                   options.max_shard_bytes.has_value()));
  }
  LOCKSTEP_ASSIGN_OR_RETURN(
      const auto session,
      Session::Create(sources.plan, {.assignment = std::move(assignment),
                                     .seed = options.data_options.seed,
                                     .memory_limit = options.memory_limit,
                                     .job = &job,
                                     .timeout = Seconds(options.timeout_seconds),
                                     .profile = options.profile}));
  if (sources.evaluation)
    LOCKSTEP_RETURN_IF_ERROR(
        WithContext("the evaluation plan",
                    AddEvaluation(*session, *sources.evaluation, options.data_options.seed)));
  if (sources.weights) {
    LOCKSTEP_RETURN_IF_ERROR(
        LoadGivenWeights(*session, options.weights[0], *sources.weights, first));
    sources.weights.reset();
  }
  LOCKSTEP_ASSIGN_OR_RETURN(CheckpointManager checkpoints,
                            CheckpointManager::Create(job, *session, options.out, folder.get()));
  if (options.resume) LOCKSTEP_RETURN_IF_ERROR(checkpoints.Resume(*feed, options.new_data));
  const int64_t earlier = checkpoints.saved();
  if (program.lacks_weights() && options.weights.empty() && earlier == 0) {
    return Invalid(options.plan, " was compiled with --no-weights; give them with --weights");
  }
  if (options.resume) {
    LOCKSTEP_ASSIGN_OR_RETURN(const int64_t steps,
                              CountSteps(options, program, feed->cursor(), earlier));
    // States that the checkpoint lacks have come from the plan.
    LOCKSTEP_RETURN_IF_ERROR(sources.plan.CheckInitialValues());
    LOCKSTEP_RETURN_IF_ERROR(checkpoints.Rewind(earlier + steps));
    if (first && earlier > 0 && !options.weights.empty())
      std::cerr << "The checkpoint's weights take the place of --weights\n";
  }

  aftermath.signals = std::make_unique<StopSignals>();
  const StopSignals& signals = *aftermath.signals;
  job.InterruptWith([&signals] { return signals.Check(); });
  Runner runner(options, job, *session, *feed, held_out.get(), folder.get(), checkpoints, signals);
  absl::Status status = CatchExceptions([&] {
    LOCKSTEP_RETURN_IF_ERROR(runner.TakeSteps());
    return runner.Finish();
  });
  if (status.ok()) return status;
  job.Leave(status);  // before the save, which may be long
  aftermath.note = runner.KeepFinishedWork();
  return status;
}

}  // namespace

absl::Status Run(const RunOptions& options, const Joiner& join) {
  // Whoever reads the progress may go away, as a `| tee` does on Ctrl-C.
  std::signal(SIGPIPE, SIG_IGN);
  MappingGuard::InstallHandler();
  const Seconds timeout(options.timeout_seconds);
  LOCKSTEP_ASSIGN_OR_RETURN(const std::unique_ptr<Job> job, join(timeout));
  Aftermath aftermath;
  const absl::Status status = CatchExceptions([&] { return RunInJob(*job, options, aftermath); });
  if (status.ok()) return CloseJob(*job, timeout);
  job->Leave(status);
  job->Report([&](const absl::Status& cause) {
    PrintError(absl::StrCat(cause.message(), aftermath.note));
  });
  return {status.code(), ""};
}

}  // namespace lockstep::runtime
