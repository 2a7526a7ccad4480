#include "runtime/session/weights.h"

#include <algorithm>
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

}  // namespace

absl::StatusOr<std::vector<std::string>> LoadWeights(Session& session, const TensorMap& tensors) {
  std::vector<std::pair<const plan::State*, std::span<const std::byte>>> values;
  std::vector<Tensor> converted;
  std::vector<std::string> missing;
  std::set<std::string_view> known;
  for (const plan::State* state : *session.program().states()) {
    if (!IsWeight(*state)) continue;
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

absl::Status SaveWeights(Session& session, const std::filesystem::path& path) {
  const auto& states = *session.program().states();
  std::vector<SafetensorsWriter::Entry> entries;
  for (uint32_t index = 0; index < states.size(); ++index) {
    const plan::State& state = *states.Get(index);
    if (!IsWeight(state)) continue;
    for (const std::string& name : TextsOf(state.names())) {
      entries.push_back(
          {name, state.dtype(), {state.shape()->begin(), state.shape()->end()}, index});
    }
  }
  LOCKSTEP_ASSIGN_OR_RETURN(auto writer, SafetensorsWriter::Create(path, std::move(entries)));
  std::vector<std::byte> chunk;
  for (const SafetensorsWriter::Entry& entry : writer.entries()) {
    const plan::State& state = *states.Get(entry.tag);
    const int64_t bytes = BytesOf(state);
    for (int64_t offset = 0; offset < bytes; offset += kSaveChunkBytes) {
      chunk.resize(std::min(kSaveChunkBytes, bytes - offset));
      LOCKSTEP_RETURN_IF_ERROR(session.ReadState(state, offset, chunk));
      LOCKSTEP_RETURN_IF_ERROR(writer.Append(chunk));
    }
  }
  return writer.Commit();
}

}  // namespace lockstep::runtime
