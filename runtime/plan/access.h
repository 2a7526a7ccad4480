// Small questions about the tables of a verified program.

#ifndef RUNTIME_PLAN_ACCESS_H_
#define RUNTIME_PLAN_ACCESS_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <utility>
#include "runtime/plan/mesh.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

using Strings = flatbuffers::Vector<flatbuffers::Offset<flatbuffers::String>>;
using Extents = flatbuffers::Vector<flatbuffers::Offset<plan::Extent>>;

// Each of these three takes a missing field as an empty one.
template <typename Scalar>
std::span<const Scalar> SpanOf(const flatbuffers::Vector<Scalar>* vector) {
  if (vector == nullptr) return {};
  return {vector->data(), vector->size()};
}

inline std::string_view TextOf(const flatbuffers::String* text) {
  return text == nullptr ? std::string_view() : text->string_view();
}

std::vector<std::string> TextsOf(const Strings* texts);

int64_t BytesOf(const plan::State& state);

// By any of its names; null if there is none.
const plan::State* FindState(const plan::Program& program, std::string_view name);

// Consecutive bytes of a tensor.
struct Shard {
  int64_t offset = 0;
  int64_t bytes = 0;

  bool operator==(const Shard&) const = default;
};

// With no bytes, it may lie outside both.
inline Shard Overlap(Shard a, Shard b) {
  const int64_t offset = std::max(a.offset, b.offset);
  return {offset, std::max<int64_t>(0, std::min(a.offset + a.bytes, b.offset + b.bytes) - offset)};
}

// A rank's part of `bytes` that are divided evenly, in units that are `width` wide.
Shard EvenShard(int64_t bytes, int64_t width, RankPlace place);

// Every buffer that a command reads, writes or frees.
std::vector<uint32_t> BuffersOf(const plan::Command& command);

inline bool IsCollective(const plan::Command& command) {
  return command.action_as_AllReduce() || command.action_as_AllGather() ||
         command.action_as_ReduceScatter() || command.action_as_Halo() ||
         command.action_as_AllToAll();
}

// Whether it belongs in PyTorch's state_dict.
inline bool IsWeight(const plan::State& state) {
  return state.kind() == plan::StateKind::Parameter || state.kind() == plan::StateKind::Buffer;
}

// Whether the symbol is the number of rows in the whole batch.
inline bool CountsRows(const plan::Program& program, const plan::Symbol& symbol) {
  return symbol.kind() == plan::SymbolKind::Input &&
         std::cmp_equal(program.inputs()->Get(symbol.input())->batch_axis(), symbol.axis());
}

// Whether it has one element, whatever the batch.
bool IsScalar(const plan::Program& program, const plan::Output& output);

// Such as "[batch, 3, 2*n]".
std::string FormatExtents(const Extents& shape);

// Such as "encoder.0.norm", or empty if the place is unknown.
inline std::string ModuleOf(const plan::Source* source) {
  return source == nullptr ? "" : std::string(TextOf(source->module_()));
}

// Such as "model.py:41", or empty if the place is unknown.
std::string FormatLine(const plan::Source* source);

// "model.py:41: <message> (<detail>, in module 'head')", less whatever is unknown or empty.
std::string AtSource(const plan::Source* source, std::string_view message,
                     std::string_view detail = {});

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_ACCESS_H_
