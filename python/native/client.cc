#include "python/native/client.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/checkpoint/states.h"
#include "runtime/distributed/job/facts.h"
#include "runtime/plan/access.h"
#include "runtime/plan/version.h"
#include "runtime/session/job_outputs.h"
#include "runtime/session/weights.h"
#include "runtime/train/checkpointer.h"
#include "runtime/train/step_driver.h"
#include "toml++/toml.h"

namespace lockstep::python {
namespace {

using runtime::Invalid;
using runtime::PlanId;
using runtime::Tensor;

PlanInfo Describe(PlanId id, const plan::Program& program) {
  PlanInfo info{.id = id, .lr = toml::parse(runtime::TextOf(program.recipe()))["lr"].value_or(0.0)};
  for (const plan::State* state : *program.states())
    info.states.push_back({runtime::TextsOf(state->names()), state->kind(), state->sharded()});
  for (const plan::Output* output : *program.outputs())
    info.outputs.push_back(output->name()->str());
  return info;
}

// Every process gets the bytes that the first brings.
absl::StatusOr<std::vector<std::byte>> Broadcast(runtime::Job& job,
                                                 std::span<const std::byte> own) {
  LOCKSTEP_ASSIGN_OR_RETURN(const auto all,
                            job.Share(job.process() == 0 ? runtime::AsText(own) : ""));
  const std::span<const std::byte> bytes = runtime::AsBytes(all[0]);
  return std::vector(bytes.begin(), bytes.end());
}

}  // namespace

absl::StatusOr<const plan::State*> Client::StateOf(PlanId id, const std::string& name) const {
  if (const plan::State* state = runtime::FindState(session_->program(id), name)) return state;
  return Invalid("the plan has no state ", runtime::Quoted(name));
}

absl::StatusOr<PlanInfo> Client::AddPlan(const std::filesystem::path& path,
                                         const std::map<std::string, StateRef>& aliases) {
  LOCKSTEP_ASSIGN_OR_RETURN(runtime::Plan loaded, runtime::Plan::Load(path));
  const runtime::Plan& plan = plans_.emplace_back(std::move(loaded));
  LOCKSTEP_RETURN_IF_ERROR(
      runtime::RequireSame(job_, {{"the release of Lockstep", std::string(runtime::kVersion)},
                                  {"the plan that the model and the recipe compile to",
                                   absl::StrCat("checksum ", absl::Hex(plan.checksum()))}}));
  LOCKSTEP_ASSIGN_OR_RETURN(const PlanId id, Open(plan, aliases));
  return Describe(id, plan.program());
}

absl::StatusOr<PlanId> Client::Open(const runtime::Plan& plan,
                                    const std::map<std::string, StateRef>& aliases) {
  if (session_ != nullptr) {
    runtime::StateAliases states;
    for (const auto& [name, owner] : aliases) {
      const plan::State* state = runtime::FindState(plan.program(), name);
      if (state == nullptr) continue;
      LOCKSTEP_ASSIGN_OR_RETURN(states[state], StateOf(owner.first, owner.second));
    }
    return session_->Add(plan, states, /*seed=*/0);
  }

  const std::optional<int64_t> limit = runtime::ParseBytes(options_.memory_limit);
  if (!limit && !options_.memory_limit.empty())
    return Invalid("memory_limit needs a size such as 512MiB or 40GB, not ",
                   runtime::Quoted(options_.memory_limit));
  LOCKSTEP_ASSIGN_OR_RETURN(auto assignment,
                            runtime::DeviceAssignment::Join(job_, options_.devices, options_.split,
                                                            plan.program().target()->backend()));
  LOCKSTEP_ASSIGN_OR_RETURN(session_,
                            runtime::Session::Create(plan, {.assignment = std::move(assignment),
                                                            .memory_limit = limit,
                                                            .job = &job_,
                                                            .timeout = options_.timeout}));
  return runtime::kMainPlan;
}

absl::StatusOr<std::vector<Tensor>> Client::Step(PlanId id, const runtime::TensorMap& batch,
                                                 bool own_rows,
                                                 const std::atomic<bool>* interrupt) {
  LOCKSTEP_RETURN_IF_ERROR(runtime::TakeStep(
      *session_, job_,
      {.plan = id, .batch = &batch, .own_rows = own_rows, .interrupt = interrupt}));
  std::vector<Tensor> outputs;
  for (const plan::Output* output : *session_->program(id).outputs()) {
    LOCKSTEP_ASSIGN_OR_RETURN(outputs.emplace_back(),
                              own_rows ? session_->ReadOutput(*output) : WholeOutput(*output));
  }
  return outputs;
}

absl::StatusOr<Tensor> Client::WholeOutput(const plan::Output& output) {
  LOCKSTEP_ASSIGN_OR_RETURN(Tensor own, session_->ReadOutput(output));
  if (job_.processes() == 1 || output.local_extent() < 0) return own;
  LOCKSTEP_ASSIGN_OR_RETURN(auto parts, runtime::ExchangeParts(job_, own, /*to_all=*/true));
  return runtime::JoinParts(output, std::move(parts));
}

absl::StatusOr<std::vector<Tensor>> Client::Read(PlanId id, const std::vector<std::string>& names) {
  LOCKSTEP_RETURN_IF_ERROR(session_->CheckStatesIntact());
  std::vector<Tensor> values;
  for (const std::string& name : names) {
    LOCKSTEP_ASSIGN_OR_RETURN(const plan::State* state, StateOf(id, name));
    LOCKSTEP_ASSIGN_OR_RETURN(values.emplace_back(), runtime::GatherState(*session_, job_, *state));
  }
  return values;
}

absl::StatusOr<bool> Client::Holds(PlanId id, const std::string& name,
                                   const runtime::TensorView& tensor) {
  LOCKSTEP_ASSIGN_OR_RETURN(const plan::State* state, StateOf(id, name));
  if (tensor.dtype != state->dtype() ||
      !std::ranges::equal(tensor.shape, runtime::SpanOf(state->shape())))
    return false;
  const runtime::Shard held = session_->HeldBy(job_.process(), *state);
  std::vector<std::byte> bytes(held.bytes);
  LOCKSTEP_RETURN_IF_ERROR(session_->ReadState(*state, held.offset, bytes));
  return bytes.empty() || std::ranges::equal(bytes, tensor.bytes.subspan(held.offset, held.bytes));
}

// Where the processes bring different values, as unseeded models do, the first one's count.
absl::StatusOr<runtime::TensorSet> Client::TakeFromFirst(const runtime::TensorMap& tensors) {
  runtime::TensorSet set;
  set.tensors = tensors;
  if (job_.processes() == 1) return set;
  std::string kinds;
  std::vector<int64_t> hashes;
  for (const auto& [name, tensor] : tensors) {
    absl::StrAppend(&kinds, name, runtime::FormatShape(tensor.shape), tensor.dtype);
    hashes.push_back(static_cast<int64_t>(runtime::HashOf(tensor.bytes)));
  }
  LOCKSTEP_RETURN_IF_ERROR(runtime::RequireSame(
      job_, {{"the weights' names, shapes and types",
              absl::StrCat("checksum ", absl::Hex(runtime::HashOf(runtime::AsBytes(kinds))))}}));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto all, job_.ShareWords(hashes));
  for (size_t i = 0; const auto& [name, tensor] : tensors) {
    const bool alike =
        std::ranges::all_of(all, [&](const auto& theirs) { return theirs[i] == hashes[i]; });
    ++i;
    if (alike) continue;
    LOCKSTEP_ASSIGN_OR_RETURN(std::vector<std::byte> bytes, Broadcast(job_, tensor.bytes));
    set.Keep(name, {tensor.dtype, tensor.shape, std::move(bytes)});
  }
  return set;
}

absl::Status Client::Write(PlanId id, const std::vector<std::string>& names,
                           const runtime::TensorMap& tensors, bool from_first) {
  runtime::TensorSet given;
  given.tensors = tensors;
  if (from_first) {
    LOCKSTEP_ASSIGN_OR_RETURN(given, TakeFromFirst(tensors));
  }
  std::vector<const plan::State*> states;
  for (const std::string& name : names) {
    LOCKSTEP_ASSIGN_OR_RETURN(states.emplace_back(), StateOf(id, name));
  }
  return runtime::LoadStates(*session_, states, given.tensors).status();
}

absl::Status Client::Save(PlanId id, const std::filesystem::path& path) {
  return runtime::SaveCheckpoint(*session_, id, job_, path);
}

absl::StatusOr<std::vector<std::string>> Client::Load(PlanId id,
                                                      const std::filesystem::path& path) {
  LOCKSTEP_ASSIGN_OR_RETURN(const runtime::Checkpoint checkpoint,
                            runtime::OpenVerified(job_, path));
  absl::StatusOr<std::vector<std::string>> warnings = runtime::Restore(*session_, checkpoint, id);
  LOCKSTEP_RETURN_IF_ERROR(runtime::WithContext("cannot load " + path.string(), warnings.status()));
  return warnings;
}

}  // namespace lockstep::python
