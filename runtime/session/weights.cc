#include "runtime/session/weights.h"

#include <algorithm>
#include <functional>
#include <set>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/io/convert.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {
namespace {

constexpr int64_t kSaveChunkBytes = int64_t{1} << 20;

using NamedTensor = TensorMap::value_type;

void CopyOut(const TensorView& tensor, const Share& part, const Evictor& evict,
             std::span<std::byte> bytes) {
  CopyCommon(Share({0, std::ssize(tensor.bytes)}), tensor.bytes, part, bytes);
  if (evict) evict(tensor.bytes.subspan(part.Extent().offset, part.Extent().bytes));
}

// The elements that a part of a state has, as the tensor stores them.
TensorView Pick(const plan::State& state, const Share& part, const TensorView& tensor,
                const Evictor& evict, std::vector<std::byte>& room) {
  const Share stored = part.WithWidth(ByteWidth(state.dtype()), ByteWidth(tensor.dtype));
  room.resize(stored.bytes());
  CopyOut(tensor, stored, evict, room);
  return {tensor.dtype, {stored.bytes() / ByteWidth(tensor.dtype)}, room};
}

std::vector<Share> HeldChunks(const Session& session, const plan::State& state) {
  std::vector<Share> chunks;
  for (const Share& share : session.HeldShares(state))
    std::ranges::copy(share.Chunks(), std::back_inserter(chunks));
  return chunks;
}

// The state's entries in `tensors`, under any of its names.
absl::StatusOr<std::vector<const NamedTensor*>> FindWeight(const plan::State& state,
                                                           const TensorMap& tensors) {
  std::vector<const NamedTensor*> entries;
  for (const std::string& name : TextsOf(state.names())) {
    const auto found = tensors.find(name);
    if (found == tensors.end()) continue;
    if (!std::ranges::equal(found->second.shape, SpanOf(state.shape()))) {
      return Invalid("weight ", Quoted(name), " has shape ", FormatShape(found->second.shape),
                     ", but the plan wants ", FormatShape(SpanOf(state.shape())));
    }
    entries.push_back(&*found);
  }
  return entries;
}

// Whether every value of the one type is a value of the other.
bool AlwaysFits(plan::DType from, plan::DType to) {
  using enum plan::DType;
  return from == to || ((from == F16 || from == BF16 || from == F32) && (to == F32 || to == F64));
}

// Finds whatever would stop the state from being set halfway.
absl::Status CheckValues(const Session& session, const plan::State& state,
                         std::span<const NamedTensor* const> entries, const Evictor& evict) {
  const auto& [name, tensor] = *entries[0];
  const bool fits = AlwaysFits(tensor.dtype, state.dtype());
  if (fits && entries.size() == 1) return absl::OkStatus();
  std::vector<std::byte> room;
  std::vector<std::byte> other_room;
  for (const Share& chunk : HeldChunks(session, state)) {
    const TensorView values = Pick(state, chunk, tensor, evict, room);
    for (const NamedTensor* other : entries.subspan(1)) {
      if (other->second.dtype == tensor.dtype &&
          AsText(Pick(state, chunk, other->second, evict, other_room).bytes) == AsText(room))
        continue;
      return Invalid("weights ", Quoted(name), " and ", Quoted(other->first),
                     " are tied in the model, but have different values");
    }
    if (fits) continue;
    LOCKSTEP_RETURN_IF_ERROR(
        WithContext("weight " + Quoted(name), Convert(values, state.dtype()).status()));
  }
  return absl::OkStatus();
}

absl::Status SetState(Session& session, const plan::State& state, const TensorView& tensor,
                      const Evictor& evict) {
  if (tensor.dtype == state.dtype() && !evict) return session.WriteState(state, 0, tensor.bytes);
  std::vector<std::byte> room;
  return session.FillState(state, [&](const Share& chunk, std::span<std::byte> bytes) {
    if (tensor.dtype == state.dtype()) {
      CopyOut(tensor, chunk, evict, bytes);
      return absl::OkStatus();
    }
    LOCKSTEP_ASSIGN_OR_RETURN(const Tensor converted,
                              Convert(Pick(state, chunk, tensor, evict, room), state.dtype()));
    std::ranges::copy(converted.bytes, bytes.begin());
    return absl::OkStatus();
  });
}

absl::Status ForEachChunk(const plan::Program& program, StateReader visit) {
  std::vector<std::byte> chunk;
  for (const SafetensorsWriter::Entry& entry : WeightEntries(program)) {
    const plan::State& state = *program.states()->Get(entry.tag);
    const int64_t bytes = BytesOf(state);
    for (int64_t offset = 0; offset < bytes; offset += kSaveChunkBytes) {
      chunk.resize(std::min(kSaveChunkBytes, bytes - offset));
      LOCKSTEP_RETURN_IF_ERROR(visit(state, offset, chunk));
    }
  }
  return absl::OkStatus();
}

// Fills `bytes` on the first `receivers` processes with the state from `offset` on. Each byte comes
// from the first rank that holds it.
absl::Status GatherRange(Session& session, Job& job, const plan::State& state, int64_t offset,
                         std::span<std::byte> bytes, int receivers) {
  const DeviceAssignment& assignment = session.assignment();
  const Shard range{offset, std::ssize(bytes)};
  std::vector<std::vector<Share>> parts(job.processes());
  std::vector<int64_t> from(job.processes());
  MeshPlace place{0, assignment.mesh()};
  for (int process = 0; process < job.processes(); ++process) {
    for (int rank = 0; rank < assignment.ranks_by_process()[process]; ++rank, ++place.rank) {
      if (HoldsFirstCopy(DivisionOf(state), place))
        from[process] += parts[process].emplace_back(ShareOf(state, place).Within(range)).bytes();
    }
  }
  std::vector<ByteRange> to(job.processes());
  std::fill_n(to.begin(), receivers, ByteRange{0, from[job.process()]});
  LOCKSTEP_ASSIGN_OR_RETURN(std::span<std::byte> outgoing, job.Outgoing(to[0].bytes));
  for (const Share& part : parts[job.process()]) {
    LOCKSTEP_RETURN_IF_ERROR(session.ReadShare(state, part, outgoing.first(part.bytes())));
    outgoing = outgoing.subspan(part.bytes());
  }
  if (job.process() >= receivers)
    return job.Exchange(to, std::vector<int64_t>(job.processes())).status();
  LOCKSTEP_ASSIGN_OR_RETURN(std::span<const std::byte> incoming, job.Exchange(to, from));
  for (const std::vector<Share>& of_process : parts) {
    for (const Share& part : of_process)
      incoming = incoming.subspan(CopyCommon(part, incoming, Share(range), bytes));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<SafetensorsWriter::Entry> WeightEntries(const plan::Program& program) {
  std::vector<SafetensorsWriter::Entry> entries;
  for (uint32_t index = 0; index < program.states()->size(); ++index) {
    const plan::State& state = *program.states()->Get(index);
    if (!IsWeight(state)) continue;
    for (const std::string& name : TextsOf(state.names())) {
      entries.push_back(
          {name, state.dtype(), {state.shape()->begin(), state.shape()->end()}, index});
    }
  }
  SafetensorsWriter::Sort(entries);
  return entries;
}

std::set<std::string> WeightNames(const plan::Program& program) {
  std::set<std::string> names;
  for (SafetensorsWriter::Entry& entry : WeightEntries(program))
    names.insert(std::move(entry.name));
  return names;
}

absl::StatusOr<std::vector<std::string>> LoadWeights(Session& session, const TensorMap& tensors,
                                                     const Evictor& evict) {
  std::vector<const plan::State*> weights;
  for (const plan::State* state : *session.program().states()) {
    if (IsWeight(*state)) weights.push_back(state);
  }
  return LoadStates(session, weights, tensors, evict);
}

absl::StatusOr<std::vector<std::string>> LoadStates(Session& session,
                                                    std::span<const plan::State* const> states,
                                                    const TensorMap& tensors,
                                                    const Evictor& evict) {
  std::vector<std::pair<const plan::State*, const TensorView*>> values;
  std::vector<std::string> missing;
  std::set<std::string_view> known;
  for (const plan::State* state : states) {
    for (const flatbuffers::String* name : *state->names()) known.insert(TextOf(name));
    LOCKSTEP_ASSIGN_OR_RETURN(const auto entries, FindWeight(*state, tensors));
    if (entries.empty()) {
      missing.push_back(state->names()->Get(0)->str());
      continue;
    }
    LOCKSTEP_RETURN_IF_ERROR(CheckValues(session, *state, entries, evict));
    values.emplace_back(state, &entries[0]->second);
  }
  std::vector<std::string> unknown = NamesOf(tensors);
  std::erase_if(unknown, [&](const std::string& name) { return known.contains(name); });
  if (!missing.empty()) {
    return Invalid(missing.size() == 1 ? "a weight is" : "weights are",
                   " missing: ", QuotedList(missing),
                   unknown.empty() ? "" : "; the plan has no use for " + QuotedList(unknown));
  }
  for (const auto& [state, tensor] : values) {
    LOCKSTEP_RETURN_IF_ERROR(SetState(session, *state, *tensor, evict));
  }
  return unknown;
}

absl::StatusOr<bool> HoldsValue(Session& session, const plan::State& state,
                                const TensorView& tensor) {
  if (tensor.dtype != state.dtype() || !std::ranges::equal(tensor.shape, SpanOf(state.shape())))
    return false;
  std::vector<std::byte> held;
  std::vector<std::byte> room;
  for (const Share& chunk : HeldChunks(session, state)) {
    held.resize(chunk.bytes());
    LOCKSTEP_RETURN_IF_ERROR(session.ReadShare(state, chunk, held));
    if (AsText(Pick(state, chunk, tensor, nullptr, room).bytes) != AsText(held)) return false;
  }
  return true;
}

absl::StatusOr<Tensor> GatherState(Session& session, Job& job, const plan::State& state) {
  Tensor whole{state.dtype(),
               {state.shape()->begin(), state.shape()->end()},
               std::vector<std::byte>(BytesOf(state))};
  LOCKSTEP_RETURN_IF_ERROR(IsDivided(state) && job.processes() > 1
                               ? GatherRange(session, job, state, 0, whole.bytes, job.processes())
                               : session.ReadState(state, 0, whole.bytes));
  return whole;
}

absl::Status WriteWeights(const plan::Program& program, StateReader read,
                          const std::filesystem::path& path) {
  LOCKSTEP_ASSIGN_OR_RETURN(auto writer, SafetensorsWriter::Create(path, WeightEntries(program)));
  LOCKSTEP_RETURN_IF_ERROR(ForEachChunk(
      program, [&](const plan::State& state, int64_t offset, std::span<std::byte> chunk) {
        LOCKSTEP_RETURN_IF_ERROR(read(state, offset, chunk));
        return writer.Append(chunk);
      }));
  return writer.Commit();
}

absl::Status SaveWeights(Session& session, const std::filesystem::path& path) {
  return WriteWeights(session.program(), std::bind_front(&Session::ReadState, &session), path);
}

absl::Status SaveWeights(Session& session, Job& job, const std::filesystem::path& path) {
  const auto gather = [&](const plan::State& state, int64_t offset, std::span<std::byte> chunk) {
    if (IsDivided(state)) return GatherRange(session, job, state, offset, chunk, /*receivers=*/1);
    return job.process() == 0 ? session.ReadState(state, offset, chunk) : absl::OkStatus();
  };
  return job.process() == 0 ? WriteWeights(session.program(), gather, path)
                            : ForEachChunk(session.program(), gather);
}

}  // namespace lockstep::runtime
