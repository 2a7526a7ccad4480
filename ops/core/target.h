// What the shared passes and the ops' patterns may know about a back end. They ask for one of these
// properties, and never for the back end's name. The defaults describe a CPU.

#ifndef OPS_CORE_TARGET_H_
#define OPS_CORE_TARGET_H_

#include <cstdint>

namespace lockstep {

struct Target {
  // The host queues work and does not wait for it, so collectives run beside kernels.
  bool asynchronous = false;
  // A launch costs more than a small kernel, and one launch can serve several sets of operands.
  bool batchesLaunches = false;
  // How many rows of a long column one work item adds up.
  int64_t columnBlock = 32;
  // The library fuses attention only in half precision. Otherwise it does so only in float32.
  bool attentionInHalf = false;
  // Products below float32's precision are fast only if their rows are whole runs of 16 bytes.
  bool alignsRows = false;
  // Convolutions want their filters channels-last, like their images.
  bool filtersChannelsLast = false;
  // A half-precision product can add a tensor, apply GELU or its slope, or sum an operand. Its ReLU
  // may drop a NaN, so it takes none.
  bool productEpilogues = false;
  // One thread is slow, so a long scan, sort or scatter must be divided among many.
  bool dividesLines = false;
  // How many rows of a very wide product, such as logits, are in memory at once.
  int64_t wideRowBlock = 2048;
  // If not 0, a kernel that reduces rows can also sum their columns, over this many rows each.
  int64_t rowsWithColumnSums = 0;
  // If not 0, products read their second matrix in strips of this many columns. They would pack it
  // so at every call, which a loop need do only once.
  int64_t packedStrip = 64;
  // Products spend no time on rows of zeros.
  bool skipsEmptyRows = true;
  // The collectives can reduce 16-bit integers.
  bool reducesInt16 = true;
};

}  // namespace lockstep

#endif  // OPS_CORE_TARGET_H_
