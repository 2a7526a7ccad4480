#include "runtime/distributed/collectives/collective.h"

#include <algorithm>
#include <tuple>

#include "runtime/distributed/collectives/blocks.h"

namespace lockstep::runtime {

bool Match(const ReducedBuffers& a, const ReducedBuffers& b) {
  return std::ranges::equal(a, b, {}, &ReducedBuffer::bytes, &ReducedBuffer::bytes);
}

bool Match(const GatheredBuffer& a, const GatheredBuffer& b) { return a.outer == b.outer; }

bool Match(const ScatteredBuffer& a, const ScatteredBuffer& b) {
  return a.outer == b.outer && a.from.bytes == b.from.bytes;
}

bool Match(const HaloBuffer& a, const HaloBuffer& b) {
  return std::tie(a.outer, a.rows, a.unit, a.start, a.stride, a.count) ==
         std::tie(b.outer, b.rows, b.unit, b.start, b.stride, b.count);
}

bool Match(const AllToAllBuffer& a, const AllToAllBuffer& b) {
  return std::tie(a.rows, a.columns, a.unit) == std::tie(b.rows, b.columns, b.unit);
}

std::vector<std::span<const std::byte>> MemoryOf(const Collective& collective, RankPlace place) {
  std::vector<std::span<const std::byte>> memory;
  const auto add = [&](const std::byte* data, int64_t bytes) { memory.emplace_back(data, bytes); };
  const auto share = [&](int64_t things) {
    return EvenPieces(things, 1, 1, place.ranks)[place.rank];
  };
  if (const auto* parts = std::get_if<ReducedBuffers>(&collective)) {
    for (const ReducedBuffer& part : *parts) add(part.data, part.bytes);
  } else if (const auto* gather = std::get_if<GatheredBuffer>(&collective)) {
    add(gather->from, gather->outer * gather->piece);
    memory.emplace_back(gather->to);
  } else if (const auto* scatter = std::get_if<ScatteredBuffer>(&collective)) {
    add(scatter->from.data, scatter->from.bytes);
    add(scatter->to, scatter->outer * scatter->piece);
  } else if (const auto* halo = std::get_if<HaloBuffer>(&collective)) {
    add(halo->from, halo->outer * share(halo->rows) * halo->unit);
    add(halo->to, halo->outer * halo->count * halo->unit);
  } else if (const auto* matrix = std::get_if<AllToAllBuffer>(&collective)) {
    add(matrix->from, matrix->rows * share(matrix->columns) * matrix->unit);
    add(matrix->to, share(matrix->rows) * matrix->columns * matrix->unit);
  }
  return memory;
}

}  // namespace lockstep::runtime
