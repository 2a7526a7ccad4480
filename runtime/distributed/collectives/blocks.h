// Which bytes go from which rank to which, in the collectives that only move them.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_BLOCKS_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_BLOCKS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/distributed/collectives/communicator.h"

namespace lockstep::runtime {

// Where the rows of a block lie in a buffer.
struct Strided {
  int64_t offset = 0;
  int64_t pitch = 0;
};

// `rows` runs of `width` bytes, to be copied from one buffer to another.
struct Block {
  [[nodiscard]] int64_t bytes() const { return rows * width; }

  // Whether there are no gaps between its rows on that side.
  [[nodiscard]] bool LiesTogether(Strided side) const { return rows <= 1 || side.pitch == width; }

  // The same with no gaps between the rows, in the target or in the source.
  [[nodiscard]] Block Packing() const { return {rows, width, from, {0, width}}; }
  [[nodiscard]] Block Unpacking() const { return {rows, width, {0, width}, to}; }

  // Those of the `count` rows from `first` that it has.
  [[nodiscard]] Block Rows(int64_t first, int64_t count) const;

  int64_t rows = 0;
  int64_t width = 0;
  Strided from;
  Strided to;
};

// What the rank at place `sender` in a group of `ranks` gives the one at `receiver`.
Block BlockOf(const HaloBuffer& halo, int sender, int receiver, int ranks);
Block BlockOf(const AllToAllBuffer& buffer, int sender, int receiver, int ranks);

// How many bytes of that rank's `to` must be zeroed before the blocks come: all or none.
int64_t BytesToZero(const HaloBuffer& halo, int receiver);

// Each rank's piece, when `bytes` are [outer, rows, unit] and the rows are divided evenly.
std::vector<int64_t> EvenPieces(int64_t bytes, int64_t outer, int64_t unit, int ranks);

// In the host's memory.
void CopyBlock(const Block& block, const std::byte* from, std::byte* to);

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_BLOCKS_H_
