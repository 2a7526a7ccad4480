#include "python/native/client.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/train/checkpointer.h"
#include "runtime/checkpoint/states.h"
#include "runtime/distributed/job/facts.h"
#include "runtime/plan/version.h"
#include "runtime/session/job_batches.h"
#include "runtime/session/job_outputs.h"
#include "runtime/session/weights.h"

namespace lockstep::binding {
namespace {

using runtime::Invalid;
using runtime::PlanId;
using runtime::Tensor;

Json Describe(const plan::Program& program) {
  Json states = Json::array();
  for (const plan::State* state : *program.states()) {
    states.push_back({{"names", runtime::TextsOf(state->names())},
                      {"kind", plan::EnumNameStateKind(state->kind())},
                      {"sharded", state->sharded()}});
  }
  Json outputs = Json::array();
  for (const plan::Output* output : *program.outputs()) outputs.push_back(output->name()->str());
  return {{"states", states}, {"outputs", outputs}};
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

absl::Status RequireSameCall(runtime::Job& job, const std::string& call) {
  if (job.processes() == 1) return absl::OkStatus();
  return runtime::RequireSame(job, {{"what they do next", call}});
}

absl::StatusOr<Reply> Workshop::Serve(const Request& request) {
  if (request.fields.contains("together"))
    LOCKSTEP_RETURN_IF_ERROR(RequireSameCall(job_, request.fields.at("together")));
  const std::string call = request.fields.at("call");
  if (call == "add") return Add(request);
  const PlanId id = request.fields.at("plan");
  if (call == "step") return Step(request, id);
  if (call == "read") return Read(request, id);
  if (call == "write") return Write(request, id);
  if (call == "holds") return Holds(request, id);
  if (call == "load") return Load(request, id);
  if (call != "save") return absl::InternalError("there is no call " + runtime::Quoted(call));
  LOCKSTEP_RETURN_IF_ERROR(runtime::SaveCheckpoint(
      *session_, id, job_, runtime::AsText(request.tensors.at("path").bytes)));
  return Reply();
}

absl::StatusOr<const plan::State*> Workshop::StateOf(PlanId id, const std::string& name) const {
  if (const plan::State* state = runtime::FindState(session_->program(id), name)) return state;
  return Invalid("the plan has no state ", runtime::Quoted(name));
}

absl::StatusOr<Reply> Workshop::Add(const Request& request) {
  LOCKSTEP_ASSIGN_OR_RETURN(runtime::Plan loaded,
                            runtime::Plan::Load(runtime::AsText(request.tensors.at("path").bytes)));
  const runtime::Plan& plan = plans_.emplace_back(std::move(loaded));
  LOCKSTEP_RETURN_IF_ERROR(
      runtime::RequireSame(job_, {{"the release of Lockstep", std::string(runtime::kVersion)},
                                  {"the plan that the model and the recipe compile to",
                                   absl::StrCat("checksum ", absl::Hex(plan.checksum()))}}));
  Reply reply{Describe(plan.program())};
  LOCKSTEP_ASSIGN_OR_RETURN(reply.fields["plan"], Open(plan, request.fields));
  return reply;
}

absl::StatusOr<PlanId> Workshop::Open(const runtime::Plan& plan, const Json& fields) {
  if (session_ != nullptr) {
    runtime::StateAliases aliases;
    for (const auto& [name, lender] : fields.at("aliases").items()) {
      const plan::State* state = runtime::FindState(plan.program(), name);
      if (state == nullptr) continue;
      LOCKSTEP_ASSIGN_OR_RETURN(aliases[state], StateOf(lender.at(0), lender.at(1)));
    }
    return session_->Add(plan, aliases, /*seed=*/0);
  }
  std::optional<int64_t> limit;
  if (const std::string text = fields.at("memory_limit"); !text.empty()) {
    limit = runtime::ParseBytes(text);
    if (!limit)
      return Invalid("memory_limit needs a size such as 512MiB or 40GB, not ",
                     runtime::Quoted(text));
  }
  LOCKSTEP_ASSIGN_OR_RETURN(auto assignment,
                            runtime::DeviceAssignment::Join(job_, fields.at("devices").get<std::string>(),
                                                  fields.at("split").get<std::string>(),
                                                  plan.program().target()->backend()));
  LOCKSTEP_ASSIGN_OR_RETURN(
      session_, runtime::Session::Create(
                    plan, {.assignment = std::move(assignment),
                           .memory_limit = limit,
                           .job = &job_,
                           .timeout = runtime::Seconds(fields.at("timeout").get<double>())}));
  return runtime::kMainPlan;
}

absl::StatusOr<Reply> Workshop::Step(const Request& request, PlanId id) {
  const plan::Program& program = session_->program(id);
  const bool own_rows = job_.processes() > 1 && request.fields.at("own_batches");
  runtime::TensorSet batch;
  batch.tensors = request.tensors;
  runtime::StepOptions options{.plan = id, .interrupt = request.interrupt};
  LOCKSTEP_RETURN_IF_ERROR(runtime::CountRows(program, batch.tensors).status());
  LOCKSTEP_RETURN_IF_ERROR(runtime::ConvertInputs(program, batch));
  if (own_rows) {
    LOCKSTEP_ASSIGN_OR_RETURN(const runtime::OwnBatch own,
                              runtime::JoinBatches(job_, program, &batch.tensors));
    options.part = own.part;
    LOCKSTEP_RETURN_IF_ERROR(session_->Step(own.contents.tensors, options));
  } else {
    LOCKSTEP_RETURN_IF_ERROR(runtime::RequireSameBatch(job_, program, batch.tensors));
    LOCKSTEP_RETURN_IF_ERROR(session_->Step(batch.tensors, options));
  }
  Reply reply;
  for (const plan::Output* output : *program.outputs()) {
    LOCKSTEP_ASSIGN_OR_RETURN(reply.tensors.emplace_back(),
                              own_rows ? session_->ReadOutput(*output) : WholeOutput(*output));
  }
  return reply;
}

absl::StatusOr<Tensor> Workshop::WholeOutput(const plan::Output& output) {
  LOCKSTEP_ASSIGN_OR_RETURN(Tensor own, session_->ReadOutput(output));
  if (job_.processes() == 1 || output.local_extent() < 0) return own;
  LOCKSTEP_ASSIGN_OR_RETURN(auto parts, runtime::ExchangeParts(job_, own, /*to_all=*/true));
  return runtime::JoinParts(output, std::move(parts));
}

absl::StatusOr<Reply> Workshop::Read(const Request& request, PlanId id) {
  LOCKSTEP_RETURN_IF_ERROR(session_->CheckStatesIntact());
  Reply reply;
  for (const std::string name : request.fields.at("names")) {
    LOCKSTEP_ASSIGN_OR_RETURN(const plan::State* state, StateOf(id, name));
    LOCKSTEP_ASSIGN_OR_RETURN(reply.tensors.emplace_back(),
                              runtime::GatherState(*session_, job_, *state));
  }
  return reply;
}

// Whether the tensor equals the state of its name, as far as this process holds that.
absl::StatusOr<Reply> Workshop::Holds(const Request& request, PlanId id) {
  const auto& [name, tensor] = *request.tensors.begin();
  LOCKSTEP_ASSIGN_OR_RETURN(const plan::State* state, StateOf(id, name));
  if (tensor.dtype != state->dtype() ||
      !std::ranges::equal(tensor.shape, runtime::SpanOf(state->shape())))
    return Reply{{{"holds", false}}};
  const runtime::Shard held = session_->HeldBy(job_.process(), *state);
  std::vector<std::byte> bytes(held.bytes);
  LOCKSTEP_RETURN_IF_ERROR(session_->ReadState(*state, held.offset, bytes));
  return Reply{
      {{"holds", bytes.empty() ||
                     std::ranges::equal(bytes, tensor.bytes.subspan(held.offset, held.bytes))}}};
}

// Where the processes bring different values, as unseeded models do, the first one's count.
absl::StatusOr<runtime::TensorSet> Workshop::TakeFromFirst(const runtime::TensorMap& tensors) {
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

// Sets the named states, or on an error none.
absl::StatusOr<Reply> Workshop::Write(const Request& request, PlanId id) {
  runtime::TensorSet given;
  given.tensors = request.tensors;
  if (request.fields.contains("together")) {
    LOCKSTEP_ASSIGN_OR_RETURN(given, TakeFromFirst(request.tensors));
  }
  std::vector<const plan::State*> states;
  for (const std::string name : request.fields.at("names")) {
    LOCKSTEP_ASSIGN_OR_RETURN(states.emplace_back(), StateOf(id, name));
  }
  LOCKSTEP_RETURN_IF_ERROR(runtime::LoadStates(*session_, states, given.tensors).status());
  return Reply();
}

absl::StatusOr<Reply> Workshop::Load(const Request& request, PlanId id) {
  const std::string path(runtime::AsText(request.tensors.at("path").bytes));
  LOCKSTEP_ASSIGN_OR_RETURN(const runtime::Checkpoint checkpoint,
                            runtime::OpenVerified(job_, path));
  const auto warnings = runtime::Restore(*session_, checkpoint, id);
  if (!warnings.ok()) return runtime::WithContext("cannot load " + path, warnings.status());
  return Reply{{{"warnings", *warnings}}};
}

}  // namespace lockstep::binding
