#include "runtime/session/weights.h"

#include <algorithm>
#include <functional>
#include <set>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/io/convert.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime {
namespace {

constexpr int64_t kSaveChunkBytes = int64_t{1} << 20;

// The state's entry in `tensors`, or null if it has none under any of its names.
absl::StatusOr<const TensorMap::value_type*> FindWeight(const plan::State& state,
                                                        const TensorMap& tensors) {
  const TensorMap::value_type* first = nullptr;
  for (const std::string& name : TextsOf(state.names())) {
    const auto found = tensors.find(name);
    if (found == tensors.end()) continue;
    const TensorView& tensor = found->second;
    if (!std::ranges::equal(tensor.shape, SpanOf(state.shape()))) {
      return Invalid("weight ", Quoted(name), " has shape ", FormatShape(tensor.shape),
                     ", but the plan wants ", FormatShape(SpanOf(state.shape())));
    }
    if (first == nullptr) {
      first = &*found;
    } else if (tensor.dtype != first->second.dtype ||
               AsText(tensor.bytes) != AsText(first->second.bytes)) {
      return Invalid("weights ", Quoted(first->first), " and ", Quoted(name),
                     " are tied in the model, but have different values");
    }
  }
  return first;
}

// In the order of the file. An entry's tag is its state's index.
std::vector<SafetensorsWriter::Entry> EntriesOf(const plan::Program& program) {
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

absl::Status ForEachChunk(const plan::Program& program, StateReader visit) {
  std::vector<std::byte> chunk;
  for (const SafetensorsWriter::Entry& entry : EntriesOf(program)) {
    const plan::State& state = *program.states()->Get(entry.tag);
    const int64_t bytes = BytesOf(state);
    for (int64_t offset = 0; offset < bytes; offset += kSaveChunkBytes) {
      chunk.resize(std::min(kSaveChunkBytes, bytes - offset));
      LOCKSTEP_RETURN_IF_ERROR(visit(state, offset, chunk));
    }
  }
  return absl::OkStatus();
}

// Fills the first process's `chunk` of a sharded state.
absl::Status GatherChunk(Session& session, Job& job, const plan::State& state, int64_t offset,
                         std::span<std::byte> chunk) {
  const auto part = [&](int process) {
    return Overlap(session.HeldBy(process, state), {offset, std::ssize(chunk)});
  };
  const Shard own = part(job.process());
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> outgoing, job.Outgoing(own.bytes));
  LOCKSTEP_RETURN_IF_ERROR(session.ReadState(state, own.offset, outgoing));
  std::vector<ByteRange> to(job.processes());
  std::vector<int64_t> from(job.processes());
  to[0].bytes = own.bytes;
  for (int process = 0; job.process() == 0 && process < job.processes(); ++process) {
    from[process] = part(process).bytes;
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<const std::byte> incoming, job.Exchange(to, from));
  std::ranges::copy(incoming, chunk.begin());
  return absl::OkStatus();
}

}  // namespace

std::set<std::string> WeightNames(const plan::Program& program) {
  std::set<std::string> names;
  for (SafetensorsWriter::Entry& entry : EntriesOf(program)) names.insert(std::move(entry.name));
  return names;
}

absl::StatusOr<std::vector<std::string>> LoadWeights(Session& session, const TensorMap& tensors) {
  std::vector<const plan::State*> weights;
  for (const plan::State* state : *session.program().states()) {
    if (IsWeight(*state)) weights.push_back(state);
  }
  return LoadStates(session, weights, tensors);
}

absl::StatusOr<std::vector<std::string>> LoadStates(Session& session,
                                                    std::span<const plan::State* const> states,
                                                    const TensorMap& tensors) {
  std::vector<std::pair<const plan::State*, std::span<const std::byte>>> values;
  std::vector<Tensor> converted;
  std::vector<std::string> missing;
  std::set<std::string_view> known;
  for (const plan::State* state : states) {
    for (const flatbuffers::String* name : *state->names()) known.insert(TextOf(name));
    LOCKSTEP_ASSIGN_OR_RETURN(const auto* entry, FindWeight(*state, tensors));
    if (entry == nullptr) {
      missing.push_back(state->names()->Get(0)->str());
    } else if (entry->second.dtype == state->dtype()) {
      values.emplace_back(state, entry->second.bytes);
    } else {
      absl::StatusOr<Tensor> tensor = Convert(entry->second, state->dtype());
      if (!tensor.ok()) return WithContext("weight " + Quoted(entry->first), tensor.status());
      values.emplace_back(state, converted.emplace_back(*std::move(tensor)).bytes);
    }
  }
  std::vector<std::string> unknown = NamesOf(tensors);
  std::erase_if(unknown, [&](const std::string& name) { return known.contains(name); });
  if (!missing.empty()) {
    return Invalid(missing.size() == 1 ? "a weight is" : "weights are",
                   " missing: ", QuotedList(missing),
                   unknown.empty() ? "" : "; the plan has no use for " + QuotedList(unknown));
  }
  for (const auto& [state, bytes] : values) {
    LOCKSTEP_RETURN_IF_ERROR(session.WriteState(*state, 0, bytes));
  }
  return unknown;
}

absl::StatusOr<Tensor> GatherState(Session& session, Job& job, const plan::State& state) {
  Tensor whole{state.dtype(),
               {state.shape()->begin(), state.shape()->end()},
               std::vector<std::byte>(BytesOf(state))};
  const Shard own = session.HeldBy(job.process(), state);
  const auto part = std::span(whole.bytes).subspan(std::min(own.offset, BytesOf(state)), own.bytes);
  if (!part.empty()) LOCKSTEP_RETURN_IF_ERROR(session.ReadState(state, own.offset, part));
  if (!state.sharded() || job.processes() == 1) return whole;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto parts, job.Share(AsText(part)));
  auto to = whole.bytes.begin();
  for (const std::string& each : parts) to = std::ranges::copy(AsBytes(each), to).out;
  return whole;
}

absl::Status WriteWeights(const plan::Program& program, StateReader read,
                          const std::filesystem::path& path) {
  LOCKSTEP_ASSIGN_OR_RETURN(auto writer, SafetensorsWriter::Create(path, EntriesOf(program)));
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
    if (state.sharded()) return GatherChunk(session, job, state, offset, chunk);
    return job.process() == 0 ? session.ReadState(state, offset, chunk) : absl::OkStatus();
  };
  return job.process() == 0 ? WriteWeights(session.program(), gather, path)
                            : ForEachChunk(session.program(), gather);
}

}  // namespace lockstep::runtime
