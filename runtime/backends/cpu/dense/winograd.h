// 3 by 3 convolutions by Winograd's method. A tile of 2 by 2 outputs takes 16 multiplications a
// pair of channels in place of 36: the 4 by 4 inputs and the filter are each spread into 16 terms,
// which makes 16 independent products, and the outputs are gathered from those. A tall tile of 4 by
// 2 takes 24 in place of 72. Both round about as much as the direct sum does; larger tiles would
// lose digits.
//
// Only gradients use tall tiles. In those, inputs beside an output's window cancel but for
// rounding, so a window of zeros need not give zero, and a ReLU would tell.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_WINOGRAD_H_
#define RUNTIME_BACKENDS_CPU_DENSE_WINOGRAD_H_

#include <array>
#include "runtime/backends/cpu/dense/calls.h"
#include "runtime/base/rounding.h"

namespace lockstep::runtime::dense::winograd {

inline constexpr int64_t kTaps = 9;

// The tiles of a convolution from one tensor to another.
struct Tiling {
  template <typename T>
  using Pixels = std::array<T*, 24>;

  // The pixels of a rectangle that starts `before` up and to the left of a tile. Those outside are
  // `spare`.
  template <int64_t kWidth, typename T>
  Pixels<T> Around(int64_t tile, int64_t height, T* data, const Dims& shape,
                   const std::array<int64_t, 2>& before, T* spare) const {
    const int64_t image = tile / (down * across);
    const int64_t top = tile / across % down * transforms.height - before[0];
    const int64_t left = tile % across * 2 - before[1];
    Pixels<T> pixels;
    T** next = pixels.data();
    for (int64_t y = top; y < top + height; ++y) {
      for (int64_t x = left; x < left + kWidth; ++x) {
        const bool inside = y >= 0 && y < shape[1] && x >= 0 && x < shape[2];
        *next++ = inside ? data + ((image * shape[1] + y) * shape[2] + x) * shape[3] : spare;
      }
    }
    return pixels;
  }
  Pixels<const float> Inputs(int64_t tile, const float* data, const float* zeros) const {
    return Around<4>(tile, transforms.height + 2, data, from, padding, zeros);
  }
  template <typename T>
  Pixels<T> Outputs(int64_t tile, T* data, T* spare) const {
    return Around<2>(tile, transforms.height, data, to, {}, spare);
  }

  const Transforms& transforms;
  Dims from, to;
  std::array<int64_t, 2> padding;
  int64_t down = CeilDiv(to[1], transforms.height), across = CeilDiv(to[2], 2);
  int64_t tiles = to[0] * down * across;
  int64_t terms = (transforms.height + 2) * 4;
};

std::shared_ptr<LibraryCall> PrepareConvolution(const Team& team, const Tiling& tiling,
                                                bool backward);
std::shared_ptr<LibraryCall> PrepareFilterGradient(const Team& team, const Tiling& tiling);

}  // namespace lockstep::runtime::dense::winograd

#endif  // RUNTIME_BACKENDS_CPU_DENSE_WINOGRAD_H_
