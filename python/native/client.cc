#include "python/native/client.h"

#include <algorithm>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/distributed/job/facts.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/effects.h"
#include "runtime/plan/stages.h"
#include "runtime/plan/version.h"
#include "runtime/session/job_outputs.h"
#include "runtime/session/weights.h"
#include "runtime/train/checkpointer.h"
#include "toml++/toml.h"

namespace lockstep::python {
namespace {

using runtime::Invalid;
using runtime::PlanId;
using runtime::Tensor;

// What a GPU's kernels and cuDNN need. A CPU's need only that of the element.
constexpr uintptr_t kGpuAlignment = 16;

// The tensor's memory, if the first rank can keep the state there. Otherwise null.
std::byte* MemoryFor(const plan::State& state, const runtime::TensorView& tensor,
                     const runtime::DeviceAssignment& assignment) {
  const bool cuda = assignment.backend() == plan::Backend::Cuda;
  const auto address = reinterpret_cast<uintptr_t>(tensor.bytes.data());
  const bool fits =
      !runtime::IsDivided(state) && !tensor.bytes.empty() && tensor.dtype == state.dtype() &&
      std::ranges::equal(tensor.shape, runtime::SpanOf(state.shape())) &&
      tensor.gpu == (cuda ? std::optional(assignment.DeviceNumber(0)) : std::nullopt) &&
      address % (cuda ? kGpuAlignment : runtime::ByteWidth(tensor.dtype)) == 0;
  return fits ? const_cast<std::byte*>(tensor.bytes.data()) : nullptr;
}

PlanInfo Describe(PlanId id, const plan::Program& program, const runtime::LentMemory& lent) {
  std::ostringstream recipe;
  recipe << toml::json_formatter(toml::parse(runtime::TextOf(program.recipe())));
  PlanInfo info{.id = id, .recipe = recipe.str()};
  const std::set<uint32_t> written = runtime::WrittenBuffers(program);
  for (const plan::State* state : *program.states()) {
    info.states.push_back(
        {runtime::TextsOf(state->names()), state->kind(), runtime::IsDivided(*state), state->rows(),
         state->inner(), state->stage(), written.contains(state->buffer()), lent.contains(state)});
  }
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
  if (const auto found = states_.at(id).find(name); found != states_[id].end())
    return found->second;
  return Invalid("the plan has no state ", runtime::Quoted(name));
}

absl::StatusOr<PlanInfo> Client::AddPlan(const std::filesystem::path& path,
                                         const std::map<std::string, StateRef>& aliases,
                                         const runtime::TensorMap& offered) {
  LOCKSTEP_ASSIGN_OR_RETURN(runtime::Plan loaded, runtime::Plan::Load(path));
  const runtime::Plan& plan = plans_.emplace_back(std::move(loaded));
  LOCKSTEP_RETURN_IF_ERROR(
      runtime::RequireSame(job_, {{"the release of Lockstep", std::string(runtime::kVersion)},
                                  {"the plan that the model and the recipe compile to",
                                   absl::StrCat("checksum ", absl::Hex(plan.checksum()))}}));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto assignment, Assignment(plan.program()));
  std::map<std::string, const plan::State*> states;
  for (const plan::State* state : *plan.program().states()) {
    for (const std::string& name : runtime::TextsOf(state->names())) states[name] = state;
  }
  runtime::StateAliases shared;
  for (const auto& [name, owner] : aliases) {
    if (!states.contains(name)) continue;
    LOCKSTEP_ASSIGN_OR_RETURN(shared[states[name]], StateOf(owner.first, owner.second));
  }
  runtime::LentMemory lent;
  for (const auto& [name, tensor] : offered) {
    if (!states.contains(name) || shared.contains(states[name])) continue;
    if (std::byte* memory = MemoryFor(*states[name], tensor, assignment))
      lent[states[name]] = memory;
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const PlanId id, Open(plan, assignment, shared, lent));
  states_.push_back(std::move(states));
  return Describe(id, plan.program(), lent);
}

absl::StatusOr<runtime::DeviceAssignment> Client::Assignment(const plan::Program& program) {
  if (session_ != nullptr) return session_->assignment();
  return runtime::DeviceAssignment::Join(job_, options_.devices, options_.split,
                                         program.target()->backend(),
                                         runtime::CompiledMesh(program));
}

absl::StatusOr<PlanId> Client::Open(const runtime::Plan& plan,
                                    const runtime::DeviceAssignment& assignment,
                                    const runtime::StateAliases& aliases,
                                    const runtime::LentMemory& lent) {
  if (session_ != nullptr) return session_->Add(plan, aliases, /*seed=*/0, lent);
  const std::optional<int64_t> limit = runtime::ParseBytes(options_.memory_limit);
  if (!limit && !options_.memory_limit.empty())
    return Invalid("memory_limit needs a size such as 512MiB or 40GB, not ",
                   runtime::Quoted(options_.memory_limit));
  LOCKSTEP_ASSIGN_OR_RETURN(session_, runtime::Session::Create(plan, {.assignment = assignment,
                                                                      .memory_limit = limit,
                                                                      .job = &job_,
                                                                      .timeout = options_.timeout,
                                                                      .lent = lent}));
  return runtime::kMainPlan;
}

absl::StatusOr<bool> Client::Move(PlanId id, const std::string& name,
                                  const runtime::TensorView& tensor) {
  LOCKSTEP_ASSIGN_OR_RETURN(const plan::State* state, StateOf(id, name));
  std::byte* memory = MemoryFor(*state, tensor, session_->assignment());
  if (memory == nullptr) return false;
  LOCKSTEP_RETURN_IF_ERROR(session_->MoveState(*state, memory));
  return true;
}

bool Client::Admits(PlanId id, const runtime::TensorMap& batch) const {
  return runtime::BoundBatch(session_->program(id), session_->assignment().mesh()).Bind(batch).ok();
}

absl::StatusOr<StepResult> Client::Step(const runtime::StepRequest& request) {
  const absl::Status status = runtime::TakeStep(*session_, job_, request);
  if (const auto guard = session_->TakeBrokenGuard()) return std::pair(guard->number, guard->value);
  LOCKSTEP_RETURN_IF_ERROR(status);
  std::vector<Tensor> outputs;
  for (const plan::Output* output : *session_->program(request.plan).outputs()) {
    LOCKSTEP_ASSIGN_OR_RETURN(outputs.emplace_back(), request.own_rows ? OwnOutput(request, *output)
                                                                       : WholeOutput(*output));
  }
  return outputs;
}

absl::StatusOr<Tensor> Client::OwnOutput(const runtime::StepRequest& request,
                                         const plan::Output& output) {
  LOCKSTEP_ASSIGN_OR_RETURN(Tensor held, session_->ReadOutput(output));
  const std::vector<runtime::Pool>& pools = session_->assignment().pools();
  if (pools.empty() || output.local_extent() < 0) return held;
  const plan::Program& program = session_->program(request.plan);
  int64_t rows = 0;
  if (request.batch != nullptr) {
    LOCKSTEP_ASSIGN_OR_RETURN(rows, runtime::CountRows(program, *request.batch));
  }
  return runtime::TakeOwnRows(job_, pools[job_.process()], program, output, held, rows);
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
  return runtime::HoldsValue(*session_, *state, tensor);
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

absl::StatusOr<std::vector<double>> Client::ReadNumbers(PlanId id,
                                                        const std::vector<std::string>& names) {
  std::vector<double> numbers;
  for (const std::string& name : names) {
    LOCKSTEP_ASSIGN_OR_RETURN(const plan::State* state, StateOf(id, name));
    LOCKSTEP_RETURN_IF_ERROR(session_->ReadState(
        *state, 0, std::as_writable_bytes(std::span(&numbers.emplace_back(), 1))));
  }
  return numbers;
}

absl::Status Client::WriteNumbers(PlanId id, const std::map<std::string, double>& numbers) {
  for (const auto& [name, number] : numbers) {
    LOCKSTEP_ASSIGN_OR_RETURN(const plan::State* state, StateOf(id, name));
    LOCKSTEP_RETURN_IF_ERROR(session_->WriteState(*state, 0, std::as_bytes(std::span(&number, 1))));
  }
  return absl::OkStatus();
}

absl::Status Client::Save(PlanId id, const std::filesystem::path& path,
                          const runtime::Amendments& amendments) {
  return runtime::SaveCheckpoint(*session_, id, job_, path, amendments);
}

absl::StatusOr<std::vector<std::string>> Client::Restore(PlanId id,
                                                         const runtime::Checkpoint& checkpoint,
                                                         const std::set<std::string>& ignored) {
  absl::StatusOr<std::vector<std::string>> warnings =
      runtime::Restore(*session_, checkpoint, id, ignored);
  LOCKSTEP_RETURN_IF_ERROR(
      runtime::WithContext("cannot load " + checkpoint.folder().string(), warnings.status()));
  return warnings;
}

}  // namespace lockstep::python
