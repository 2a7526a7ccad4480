#include "runtime/checkpoint/states.h"

#include <algorithm>
#include <map>
#include <set>
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/job/facts.h"
#include "runtime/plan/dtype.h"
#include "runtime/session/weights.h"

namespace lockstep::runtime {
namespace {

bool IsSaved(const plan::State& state) { return state.kind() != plan::StateKind::Hyperparameter; }

// Finds the saved states by any of their names.
class Index {
 public:
  explicit Index(const Manifest& manifest) {
    for (size_t i = 0; i < manifest.states.size(); ++i) {
      for (const std::string& name : manifest.states[i].names)
        places_[{manifest.states[i].kind, name}] = i;
    }
  }

  [[nodiscard]] std::optional<size_t> Find(const plan::State& state) const {
    for (const std::string& name : TextsOf(state.names())) {
      if (const auto found = places_.find({state.kind(), name}); found != places_.end())
        return found->second;
    }
    return std::nullopt;
  }

 private:
  std::map<std::pair<plan::StateKind, std::string>, size_t> places_;
};

}  // namespace

bool NeedsAllProcesses(const plan::Program& program) {
  return std::any_of(program.states()->begin(), program.states()->end(),
                     [](const plan::State* state) { return state->sharded(); });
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

int CountParts(const Session& session, PlanId id) {
  return NeedsAllProcesses(session.program(id)) ? session.layout().PlaceOf(0).ranks
                                                : session.layout().ranks();
}

absl::Status WriteOwnParts(Session& session, const std::filesystem::path& folder, Manifest manifest,
                           PlanId id) {
  std::vector<const plan::State*> states;
  for (const plan::State* state : *session.program(id).states()) {
    if (!IsSaved(*state)) continue;
    states.push_back(state);
    manifest.states.push_back({TextsOf(state->names()),
                               state->kind(),
                               state->dtype(),
                               {state->shape()->begin(), state->shape()->end()}});
  }
  for (int rank = 0; rank < session.layout().ranks(); ++rank) {
    LOCKSTEP_RETURN_IF_ERROR(
        WritePart(folder, session.layout().PlaceOf(rank).rank, CountParts(session, id), manifest,
                  [&](size_t state, int64_t offset, std::span<std::byte> bytes) {
                    return session.ReadState(*states[state], offset, bytes);
                  }));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Restore(Session& session, const Checkpoint& checkpoint,
                                                 PlanId id) {
  const std::vector<SavedState>& saved = checkpoint.manifest().states;
  const Index index(checkpoint.manifest());
  std::map<size_t, const plan::State*> matches;
  std::vector<std::string> fresh;
  for (const plan::State* state : *session.program(id).states()) {
    if (!IsSaved(*state)) continue;
    const std::string name = state->names()->Get(0)->str();
    const std::optional<size_t> place = index.Find(*state);
    if (!place) {
      if (IsWeight(*state))
        return Invalid("it has no weight ", Quoted(name), ", so it is of another model");
      if (state->kind() == plan::StateKind::Optimizer) fresh.push_back(name);
    } else if (saved[*place].dtype != state->dtype() ||
               !std::ranges::equal(saved[*place].shape, SpanOf(state->shape()))) {
      return Invalid("its ", Quoted(name), " is ", DTypeName(saved[*place].dtype),
                     FormatShape(saved[*place].shape), ", but the plan wants ",
                     DTypeName(state->dtype()), FormatShape(SpanOf(state->shape())));
    } else if (!matches.emplace(*place, state).second) {
      return Invalid("its ", Quoted(name), " is tied to a weight that the plan keeps apart");
    }
  }
  std::vector<std::string> unused;
  for (size_t place = 0; place < saved.size(); ++place) {
    if (!matches.contains(place) && saved[place].kind != plan::StateKind::Constant &&
        saved[place].kind != plan::StateKind::Seed)
      unused.push_back(saved[place].names[0]);
  }

  const Layout& layout = session.layout();
  for (const auto& [place, state] : matches) {
    const Shard first = ShardOf(*state, layout.PlaceOf(0));
    const Shard last = ShardOf(*state, layout.PlaceOf(layout.ranks() - 1));
    LOCKSTEP_RETURN_IF_ERROR(
        checkpoint.Visit(place, first.offset, last.offset + last.bytes,
                         [&](int64_t offset, std::span<const std::byte> bytes) {
                           return session.WriteState(*state, offset, bytes);
                         }));
  }
  std::vector<std::string> warnings;
  if (!fresh.empty())
    warnings.push_back("these start afresh, since it lacks them: " + QuotedList(fresh));
  if (!unused.empty()) warnings.push_back("the plan has no use for " + QuotedList(unused));
  return warnings;
}

absl::Status ExportWeights(const plan::Program& program, const Checkpoint& checkpoint,
                           const std::filesystem::path& path) {
  const Index index(checkpoint.manifest());
  const auto read = [&](const plan::State& state, int64_t begin, std::span<std::byte> into) {
    const std::optional<size_t> place = index.Find(state);
    if (!place) return Invalid("the checkpoint has no ", QuotedList(TextsOf(state.names())));
    return checkpoint.Visit(*place, begin, begin + std::ssize(into),
                            [&](int64_t offset, std::span<const std::byte> bytes) {
                              std::ranges::copy(bytes, into.begin() + (offset - begin));
                              return absl::OkStatus();
                            });
  };
  return WriteWeights(program, read, path);
}

}  // namespace lockstep::runtime
