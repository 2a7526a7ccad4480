#include "runtime/checkpoint/states.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/distributed/job/facts.h"
#include "runtime/io/convert.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/effects.h"
#include "runtime/session/weights.h"

namespace lockstep::runtime {
namespace {

using plan::StateKind;

// passes/training gives these names. The last four are followed by a
// parameter's.
constexpr std::string_view kSkippedSteps = "optimizer.skipped_steps";
constexpr std::string_view kMeanGradient = "optimizer.exp_avg.";
constexpr std::string_view kStartStep = "optimizer.start_step.";
constexpr std::string_view kAverage = "optimizer.average.";
constexpr std::string_view kHasAverage = "optimizer.has_average.";

std::string NameOf(const plan::State& state) { return state.names()->Get(0)->str(); }

// All but the true constants, which are the plan's. Non-persistent buffers and tensor attributes
// are of that kind too, and belong to the run if its steps write them.
std::vector<const plan::State*> VariableStates(const plan::Program& program) {
  const std::set<uint32_t> written = WrittenBuffers(program);
  std::vector<const plan::State*> states;
  for (const plan::State* state : *program.states()) {
    if (state->kind() != StateKind::Constant || written.contains(state->buffer()))
      states.push_back(state);
  }
  return states;
}

// Finds the saved states by any of their names.
class Index {
 public:
  explicit Index(const Manifest& manifest) {
    for (size_t i = 0; i < manifest.states.size(); ++i) {
      for (const std::string& name : manifest.states[i].names)
        places_[{manifest.states[i].kind, name}] = i;
    }
  }

  [[nodiscard]] std::optional<size_t> Find(StateKind kind, std::string_view name) const {
    const auto found = places_.find({kind, std::string(name)});
    return found == places_.end() ? std::nullopt : std::optional(found->second);
  }

  [[nodiscard]] std::optional<size_t> Find(const plan::State& state) const {
    const std::vector<std::string> names = TextsOf(state.names());
    // A group's rate goes by its last name, the glob's. Its number may be another group's by now.
    if (state.kind() == StateKind::Hyperparameter) return Find(state.kind(), names.back());
    for (const std::string& name : names) {
      if (const std::optional<size_t> place = Find(state.kind(), name)) return place;
    }
    return std::nullopt;
  }

 private:
  std::map<std::pair<plan::StateKind, std::string>, size_t> places_;
};

// A saved int64 scalar, or 0 if there is none.
absl::StatusOr<int64_t> ReadCounter(const Checkpoint& checkpoint, std::optional<size_t> place) {
  int64_t count = 0;
  if (!place) return count;
  const SavedState& saved = checkpoint.manifest().states[*place];
  if (saved.dtype != plan::DType::I64 || !saved.shape.empty())
    return Invalid("its ", Quoted(saved.names[0]), " is no int64 scalar");
  LOCKSTEP_RETURN_IF_ERROR(checkpoint.Read(*place, Share({0, sizeof(count)}),
                                           std::as_writable_bytes(std::span(&count, 1))));
  if (count < 0) return Invalid("its ", Quoted(saved.names[0]), " is negative");
  return count;
}

// An update that was traced from Python counts its steps in its own way.
bool UsesRecipesOptimizer(const std::map<std::string, const plan::State*>& states) {
  return !states.contains("optimizer.layout");
}

// For each parameter that Adam trains, how many of the plan's updates came before its first. One
// whose moments the checkpoint lacks starts now. One that has moments and no start, as in the
// checkpoints of earlier releases, has trained all along.
absl::StatusOr<std::map<const plan::State*, int64_t>> StartSteps(const plan::Program& program,
                                                                 const Checkpoint& checkpoint,
                                                                 const Index& index) {
  std::map<std::string, const plan::State*> states;
  for (const plan::State* state : *program.states()) {
    if (state->kind() == StateKind::Optimizer) states[NameOf(*state)] = state;
  }
  LOCKSTEP_ASSIGN_OR_RETURN(
      const int64_t skipped,
      ReadCounter(checkpoint, index.Find(StateKind::Optimizer, kSkippedSteps)));
  const bool miscounts = skipped != 0 && !states.contains(std::string(kSkippedSteps));
  std::map<const plan::State*, int64_t> starts;
  for (const auto& [name, mean] : states) {
    if (!name.starts_with(kMeanGradient) || !UsesRecipesOptimizer(states)) continue;
    const std::string parameter = name.substr(kMeanGradient.size());
    const std::string start_name = absl::StrCat(kStartStep, parameter);
    LOCKSTEP_ASSIGN_OR_RETURN(
        int64_t start, ReadCounter(checkpoint, index.Find(StateKind::Optimizer, start_name)));
    if (!index.Find(*mean)) start = checkpoint.manifest().step - skipped;
    if (const auto found = states.find(start_name); found != states.end()) {
      starts[found->second] = start;
    } else if (start != 0 || miscounts) {
      return Invalid(Quoted(parameter), " has not had an update at every step, which a plan of an ",
                     "earlier release cannot allow for; compile the plan again, with `lockstep ",
                     "compile OLD.plan -o NEW.plan`");
    }
  }
  return starts;
}

// How a checkpoint's states and a plan's go together.
struct Pairing {
  std::map<size_t, const plan::State*> matches;  // by the place in the manifest
  std::vector<const plan::State*> fresh;         // which the checkpoint lacks
  std::vector<std::string> unused;               // which the plan lacks
};

absl::StatusOr<Pairing> Pair(const plan::Program& program, const std::vector<SavedState>& saved,
                             const Index& index, const std::set<std::string>& ignored) {
  Pairing pairing;
  for (const plan::State* state : VariableStates(program)) {
    const std::string name = NameOf(*state);
    if (ignored.contains(name)) continue;
    const std::optional<size_t> place = index.Find(*state);
    if (!place) {
      if (IsWeight(*state))
        return Invalid("it has no weight ", Quoted(name), ", so it is of another model");
      if (state->kind() == StateKind::Optimizer || state->kind() == StateKind::Constant)
        pairing.fresh.push_back(state);
    } else if (saved[*place].dtype != state->dtype() ||
               !std::ranges::equal(saved[*place].shape, SpanOf(state->shape()))) {
      return Invalid("its ", Quoted(name), " is ", DTypeName(saved[*place].dtype),
                     FormatShape(saved[*place].shape), ", but the plan wants ",
                     DTypeName(state->dtype()), FormatShape(SpanOf(state->shape())));
    } else if (!pairing.matches.emplace(*place, state).second) {
      return Invalid("its ", Quoted(name), " is tied to a weight that the plan keeps apart");
    }
  }
  for (size_t place = 0; place < saved.size(); ++place) {
    const StateKind kind = saved[place].kind;
    if (pairing.matches.contains(place) || ignored.contains(saved[place].names[0])) continue;
    const std::string& name = saved[place].names.back();
    if (kind == StateKind::Parameter || kind == StateKind::Buffer) {
      return Invalid("its weight ", Quoted(name), " would be lost, since the plan ",
                     FindState(program, name) == nullptr ? "has none of that name"
                                                         : "ties it to another or holds it fixed",
                     "; to start another model from some of the weights, load only those");
    }
    if (kind == StateKind::Optimizer || kind == StateKind::Hyperparameter)
      pairing.unused.push_back(name);
  }
  return pairing;
}

// Counters say nothing to a user, and come and go with the states that do.
void AddRemark(std::string_view remark, std::vector<std::string> names,
               std::vector<std::string>& remarks) {
  std::erase_if(names, [](const std::string& name) {
    return name == kSkippedSteps || name.starts_with(kStartStep) || name.starts_with(kHasAverage);
  });
  if (!names.empty()) remarks.push_back(absl::StrCat(remark, QuotedList(names)));
}

// The mesh whose ranks write the parts.
MeshShape MeshOfParts(const Session& session, PlanId id) {
  const DeviceAssignment& assignment = session.assignment();
  if (NeedsAllProcesses(session.program(id))) return assignment.mesh();
  return {.data = assignment.ranks()};
}

}  // namespace

bool NeedsAllProcesses(const plan::Program& program) {
  return std::any_of(program.states()->begin(), program.states()->end(),
                     [](const plan::State* state) { return IsDivided(*state); });
}

absl::StatusOr<Checkpoint> OpenVerified(Job& job, const std::filesystem::path& path) {
  absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(path);
  absl::Status status = checkpoint.status();
  if (std::error_code ignored; !std::filesystem::exists(path, ignored) && job.processes() > 1) {
    status = Invalid("process ", job.process(), " cannot see ", path.string(),
                     "; it must be on a file system that all share");
  }
  for (int part = job.process(); status.ok() && part < checkpoint->parts(); part += job.processes())
    status = checkpoint->Verify(part);
  LOCKSTEP_RETURN_IF_ERROR(Agree(job, status));
  return checkpoint;
}

int CountParts(const Session& session, PlanId id) { return MeshOfParts(session, id).ranks(); }

absl::Status WriteOwnParts(Session& session, const std::filesystem::path& folder, Manifest manifest,
                           PlanId id, const Amendments& amendments) {
  manifest.replica = MeshOfParts(session, id);
  manifest.replica.data = 1;
  std::vector<const plan::State*> states;
  for (const plan::State* state : VariableStates(session.program(id))) {
    if (state->kind() == StateKind::Hyperparameter && !session.WasSetByHand(*state)) continue;
    if (amendments.omitted.contains(NameOf(*state))) continue;
    states.push_back(state);
    manifest.states.push_back({TextsOf(state->names()),
                               state->kind(),
                               state->dtype(),
                               {state->shape()->begin(), state->shape()->end()},
                               {state->stage(), state->rows(), state->inner(), /*sharded=*/true}});
  }
  std::vector<std::span<const std::byte>> added;
  for (const auto& [name, tensor] : amendments.added) {
    added.push_back(tensor.bytes);
    manifest.states.push_back({{name}, StateKind::Optimizer, tensor.dtype, tensor.shape});
  }
  const auto read = [&](size_t state, const Share& share, std::span<std::byte> bytes) {
    if (state < states.size()) return session.ReadShare(*states[state], share, bytes);
    const std::span<const std::byte> whole = added[state - states.size()];
    CopyCommon(Share({0, std::ssize(whole)}), whole, share, bytes);
    return absl::OkStatus();
  };
  for (int rank = 0; rank < session.assignment().ranks(); ++rank) {
    LOCKSTEP_RETURN_IF_ERROR(WritePart(folder, session.assignment().PlaceOf(rank).rank,
                                       CountParts(session, id), manifest, read));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Restore(Session& session, const Checkpoint& checkpoint,
                                                 PlanId id, const std::set<std::string>& ignored) {
  const plan::Program& program = session.program(id);
  const Index index(checkpoint.manifest());
  LOCKSTEP_ASSIGN_OR_RETURN(const Pairing pairing,
                            Pair(program, checkpoint.manifest().states, index, ignored));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto starts, StartSteps(program, checkpoint, index));

  for (const auto& [place, state] : pairing.matches) {
    LOCKSTEP_RETURN_IF_ERROR(
        session.FillState(*state, std::bind_front(&Checkpoint::Read, &checkpoint, place)));
  }
  // The session may have trained already.
  std::vector<std::string> fresh;
  for (const plan::State* state : pairing.fresh) {
    LOCKSTEP_RETURN_IF_ERROR(session.ResetState(*state));
    fresh.push_back(NameOf(*state));
  }
  for (const auto& [state, start] : starts)
    LOCKSTEP_RETURN_IF_ERROR(session.WriteState(*state, 0, std::as_bytes(std::span(&start, 1))));

  std::vector<std::string> remarks;
  AddRemark("these start afresh, since it lacks them: ", std::move(fresh), remarks);
  AddRemark("the plan has no use for ", pairing.unused, remarks);
  return remarks;
}

absl::StatusOr<Tensor> ReadSaved(const Checkpoint& checkpoint, size_t place) {
  const SavedState& saved = checkpoint.manifest().states.at(place);
  Tensor whole{saved.dtype, saved.shape, {}};
  const int64_t size = DenseBytes(ByteWidth(saved.dtype), saved.shape).value_or(0);
  whole.bytes.resize(size);
  LOCKSTEP_RETURN_IF_ERROR(checkpoint.Read(place, Share({0, size}), whole.bytes));
  return whole;
}

bool KeepsAverages(const plan::Program& program) {
  return std::any_of(
      program.states()->begin(), program.states()->end(), [](const plan::State* state) {
        return state->kind() == StateKind::Optimizer && NameOf(*state).starts_with(kAverage);
      });
}

absl::Status ExportWeights(const plan::Program& program, const Checkpoint& checkpoint,
                           const std::filesystem::path& path, bool averaged) {
  const Index index(checkpoint.manifest());
  Tensor average;  // of the weight that is being written, in its type
  const auto read = [&](const plan::State& state, int64_t begin, std::span<std::byte> into) {
    if (const auto place = index.Find(StateKind::Optimizer, absl::StrCat(kAverage, NameOf(state)));
        place && averaged) {
      if (begin == 0) {
        LOCKSTEP_ASSIGN_OR_RETURN(const Tensor saved, ReadSaved(checkpoint, *place));
        LOCKSTEP_ASSIGN_OR_RETURN(average, Convert(saved.view(), state.dtype()));
      }
      if (std::ssize(average.bytes) != BytesOf(state))
        return Invalid("the average of ", Quoted(NameOf(state)), " has another shape");
      std::ranges::copy(std::span(average.bytes).subspan(begin, into.size()), into.begin());
      return absl::OkStatus();
    }
    const std::optional<size_t> place = index.Find(state);
    if (!place) return Invalid("the checkpoint has no ", QuotedList(TextsOf(state.names())));
    return checkpoint.Read(*place, Share({begin, std::ssize(into)}), into);
  };
  return WriteWeights(program, read, path);
}

}  // namespace lockstep::runtime
