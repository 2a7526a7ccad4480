// The innermost loops of depthwise.cc.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_VECTOR_DEPTHWISE_H_
#define RUNTIME_BACKENDS_CPU_DENSE_VECTOR_DEPTHWISE_H_

#include "runtime/backends/cpu/dense/routines.h"
#include "runtime/backends/cpu/dense/vectors.h"

namespace lockstep::runtime::dense {

template <typename Set>
struct VectorDepthwise : Vectors<Set> {
  using V = Vectors<Set>::Floats;
  using Vectors<Set>::LoadSome, Vectors<Set>::StoreSome;
  static constexpr int64_t kLanes = Set::kLanes;

  // Calls `body` for a few vectors of channels at a time. It gets the width and their count as
  // constants, their place in the taps, the pixels and what those reach, and the lanes of a vector
  // that count.
  template <int kWidth = kWidestGroup, typename Body>
  [[gnu::always_inline]] static void ForChannels(const PixelBlock& block, const Body& body) {
    if constexpr (kWidth > 1) {
      if (block.width != kWidth) return ForChannels<kWidth - 2>(block, body);
    }
    const int64_t channels = block.channels;
    for (int64_t repeat = 0; repeat < block.repeats; ++repeat) {
      const int64_t pixel = repeat * block.pixels_ahead;
      const int64_t reach = repeat * block.reached_ahead;
      int64_t c = 0;
      for (; c + 2 * kLanes <= channels; c += 2 * kLanes) {
        for (int64_t line = c; line < c + 2 * kLanes; line += kLine)
          PrefetchNext<kWidth>(block, pixel + line, reach + line);
        body.template operator()<kWidth, 2>(c, pixel + c, reach + c, kLanes);
      }
      for (; c < channels; c += kLanes)
        body.template operator()<kWidth, 1>(c, pixel + c, reach + c, channels - c);
    }
  }

  // Of what the next block reaches, only the last group's has not been read before.
  template <int kWidth>
  [[gnu::always_inline]] static void PrefetchNext(const PixelBlock& block, int64_t pixel,
                                                  int64_t reach) {
    const float* const* end = block.reached + block.groups * (kWidth + kPixels - 1);
#pragma unroll
    for (int p = 0; p < kPixels; ++p) {
      __builtin_prefetch(block.pixels[p] + block.pixels_ahead + pixel, 0, 2);
      if (block.groups > 0)
        __builtin_prefetch(end[p - kPixels] + block.reached_ahead + reach, 0, 2);
    }
  }

  // Reads what a group reaches once, and calls `body` with each pixel and tap that use it.
  template <int kWidth, typename Body>
  [[gnu::always_inline]] static void Slide(const float* const* reached, int64_t c, int64_t lanes,
                                           const Body& body) {
#pragma unroll
    for (int i = 0; i < kWidth + kPixels - 1; ++i) {
      const V x = LoadSome(reached[i] + c, lanes);
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        if (i >= p && i - p < kWidth) body(p, i - p, x);
      }
    }
  }

  static void SumProducts(const PixelBlock& given) {
    const PixelBlock block = given;
    ForChannels(block, [&]<int kWidth, int kVectors>(int64_t c, int64_t pixel, int64_t reach,
                                                     int64_t lanes) __attribute__((always_inline)) {
      V sums[kVectors][kPixels] = {};
#pragma nounroll
      for (int64_t group = 0; group < block.groups; ++group) {
#pragma unroll
        for (int j = 0; j < kVectors; ++j) {
          V taps[kWidth];
#pragma unroll
          for (int t = 0; t < kWidth; ++t)
            taps[t] = LoadSome(block.taps[group * kWidth + t] + c + j * kLanes, lanes);
          Slide<kWidth>(block.reached + group * (kWidth + kPixels - 1), reach + j * kLanes, lanes,
                        [&](int p, int t, V x) { sums[j][p] += x * taps[t]; });
        }
      }
#pragma unroll
      for (int i = 0; i < kPixels * kVectors; ++i)
        StoreSome(block.pixels[i / kVectors] + pixel + i % kVectors * kLanes,
                  sums[i % kVectors][i / kVectors], lanes);
    });
  }

  static void AddProducts(const PixelBlock& given) {
    const PixelBlock block = given;
    ForChannels(block, [&]<int kWidth, int kVectors>(int64_t c, int64_t pixel, int64_t reach,
                                                     int64_t lanes) __attribute__((always_inline)) {
      V factors[kVectors][kPixels];
#pragma unroll
      for (int i = 0; i < kPixels * kVectors; ++i)
        factors[i % kVectors][i / kVectors] =
            LoadSome(block.pixels[i / kVectors] + pixel + i % kVectors * kLanes, lanes);
#pragma nounroll
      for (int64_t group = 0; group < block.groups; ++group) {
        float* const* taps = block.taps + group * kWidth;
#pragma unroll
        for (int j = 0; j < kVectors; ++j) {
          V sums[kWidth];
#pragma unroll
          for (int t = 0; t < kWidth; ++t) sums[t] = LoadSome(taps[t] + c + j * kLanes, lanes);
          Slide<kWidth>(block.reached + group * (kWidth + kPixels - 1), reach + j * kLanes, lanes,
                        [&](int p, int t, V x) { sums[t] += x * factors[j][p]; });
#pragma unroll
          for (int t = 0; t < kWidth; ++t) StoreSome(taps[t] + c + j * kLanes, sums[t], lanes);
        }
      }
    });
  }
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_VECTOR_DEPTHWISE_H_
