#include "runtime/distributed/collectives/blocks.h"

#include <algorithm>

#include "runtime/base/rounding.h"

namespace lockstep::runtime {
namespace {

struct Run {
  int64_t first;
  int64_t count;
};

Run EvenRun(int64_t things, int rank, int ranks) {
  const int64_t each = CeilDiv(things, ranks);
  const int64_t first = std::min(things, rank * each);
  return {first, std::min(each, things - first)};
}

}  // namespace

Block Block::Rows(int64_t first, int64_t count) const {
  if (first >= rows) return {};
  return {std::min(count, rows - first),
          width,
          {from.offset + first * from.pitch, from.pitch},
          {to.offset + first * to.pitch, to.pitch}};
}

Block BlockOf(const HaloBuffer& halo, int sender, int receiver, int ranks) {
  const Run held = EvenRun(halo.rows, sender, ranks);
  const int64_t wanted = halo.start + receiver * halo.stride;
  const int64_t first = std::max(held.first, wanted);
  const int64_t end = std::min(held.first + held.count, wanted + halo.count);
  if (first >= end) return {};
  return {halo.outer,
          (end - first) * halo.unit,
          {(first - held.first) * halo.unit, held.count * halo.unit},
          {(first - wanted) * halo.unit, halo.count * halo.unit}};
}

Block BlockOf(const AllToAllBuffer& buffer, int sender, int receiver, int ranks) {
  const Run rows = EvenRun(buffer.rows, receiver, ranks);
  const Run columns = EvenRun(buffer.columns, sender, ranks);
  const int64_t width = columns.count * buffer.unit;
  return {rows.count,
          width,
          {rows.first * width, width},
          {columns.first * buffer.unit, buffer.columns * buffer.unit}};
}

int64_t BytesToZero(const HaloBuffer& halo, int receiver) {
  const int64_t wanted = halo.start + receiver * halo.stride;
  return wanted < 0 || wanted + halo.count > halo.rows ? halo.outer * halo.count * halo.unit : 0;
}

std::vector<int64_t> EvenPieces(int64_t bytes, int64_t outer, int64_t unit, int ranks) {
  std::vector<int64_t> pieces(ranks);
  for (int rank = 0; rank < ranks && outer > 0; ++rank) {
    pieces[rank] = EvenRun(bytes / outer / unit, rank, ranks).count * unit;
  }
  return pieces;
}

void CopyBlock(const Block& block, const std::byte* from, std::byte* to) {
  if (block.bytes() == 0) return;
  from += block.from.offset;
  to += block.to.offset;
  if (block.LiesTogether(block.from) && block.LiesTogether(block.to)) {
    if (from != to) std::copy_n(from, block.bytes(), to);
    return;
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    std::copy_n(from + row * block.from.pitch, block.width, to + row * block.to.pitch);
  }
}

}  // namespace lockstep::runtime
