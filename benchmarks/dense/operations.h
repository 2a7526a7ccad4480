// Sets up the comparison of each operation. No product has a bias or an activation, which only
// Lockstep and oneDNN could fuse.

#ifndef BENCHMARKS_DENSE_OPERATIONS_H_
#define BENCHMARKS_DENSE_OPERATIONS_H_

#include "benchmarks/dense/library.h"
#include "runtime/backends/cpu/dense/calls.h"

namespace lockstep::benchmarks {

struct Bench {
  runtime::dense::Team team;
  std::vector<std::unique_ptr<Library>> libraries;
  Arena arena;
};

// Of a linear layer as well as of a convolution.
using Direction = plan::ConvolutionKind;

struct Linear {
  int64_t rows, in, out;
  bool after_relu = false;   // half of the input is zero
  bool before_relu = false;  // half of the output's gradient is
  // If not 0, the rows are sequences of this length. From none to three quarters of each are
  // padding, which has no gradient.
  int64_t padded_to = 0;
};
Comparison CompareLinear(Bench& bench, const Linear& layer, Direction direction);

// One time step of a recurrent layer. Every contender packs the weight beforehand.
Comparison CompareRecurrent(Bench& bench, int64_t m, int64_t n, int64_t k);

// The queries come scaled, since not every library could fuse that.
struct Attention {
  // Tensors are [batch, length, heads, width].
  [[nodiscard]] int64_t query_row() const { return heads * width; }
  [[nodiscard]] int64_t key_row() const { return heads / group * width; }

  int64_t batch, length, heads, width;
  bool causal = true;
  int64_t group = 1;  // of heads that share their keys and values
};
Comparison CompareAttention(Bench& bench, const Attention& layer, bool gradient);

// Of square images, with the padding that keeps their size at a stride of 1 if the window is odd.
struct Convolution {
  int64_t batch, side, in, out, window;
  int64_t stride = 1, groups = 1;
};
using PrepareConvolution = decltype(&runtime::dense::PrepareWinograd);
Comparison CompareConvolution(Bench& bench, PrepareConvolution prepare, const Convolution& layer,
                              Direction direction);

// What these share.

Contender Ours(const std::shared_ptr<runtime::LibraryCall>& call, Arena& arena);

// Enters every library's methods. A and B are the first two tensors, or with `swapped` B and A.
void EnterProducts(Bench& bench, const Product& product, std::span<const Way> ways, bool swapped,
                   Comparison& comparison);
inline constexpr std::array kWaysForNewWeights = {Way::kPlain, Way::kRepacked, Way::kOlder};

// The forward pass as one partition of oneDNN's graph interface, if that fuses it. The tensors are
// the queries, keys, values and result.
std::optional<Contender> GraphAttention(const Attention& layer, Arena& arena);

}  // namespace lockstep::benchmarks

#endif  // BENCHMARKS_DENSE_OPERATIONS_H_
