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

  // Calls `body` for a few vectors of channels at a time. It gets the members, the width and the
  // vectors' count as constants, their place in the taps, the pixels and what those reach, and the
  // lanes of a vector that count.
  template <int kMembers = 1, int kWidth = kWidestRun, typename Body>
  [[gnu::always_inline]] static void ForChannels(const PixelBlock& block, const Body& body) {
    if constexpr (2 * kMembers < kLanes &&
                  kWidth == (kMembers == 1 ? kWidestRun : kWidestGroupedRun)) {
      if (block.members != kMembers)
        return ForChannels<2 * kMembers, kWidestGroupedRun>(block, body);
    }
    if constexpr (kWidth > 1) {
      if (block.width != kWidth) return ForChannels<kMembers, kWidth - 2>(block, body);
    }
    const int64_t channels = block.channels;
    for (int64_t repeat = 0; repeat < block.repeats; ++repeat) {
      const int64_t pixel = repeat * block.pixels_ahead;
      const int64_t reach = repeat * block.reached_ahead;
      int64_t c = 0;
      for (; c + 2 * kLanes <= channels; c += 2 * kLanes) {
        for (int64_t line = c; line < c + 2 * kLanes; line += kLine)
          PrefetchNext<kWidth>(block, pixel + line, reach + line);
        body.template operator()<kMembers, kWidth, 2>(c, pixel + c, reach + c, kLanes);
      }
      for (; c < channels; c += kLanes)
        body.template operator()<kMembers, kWidth, 1>(c, pixel + c, reach + c, channels - c);
    }
  }

  // Of what the next block reaches, only the last run's has not been read before.
  template <int kWidth>
  [[gnu::always_inline]] static void PrefetchNext(const PixelBlock& block, int64_t pixel,
                                                  int64_t reach) {
    const float* const* end = block.reached + block.runs * (kWidth + kPixels - 1);
#pragma unroll
    for (int p = 0; p < kPixels; ++p) {
      __builtin_prefetch(block.pixels[p] + block.pixels_ahead + pixel, 0, 2);
      if (block.runs > 0) __builtin_prefetch(end[p - kPixels] + block.reached_ahead + reach, 0, 2);
    }
  }

  // Reads one member of what a run reaches, and calls `body` with each pixel and tap that use it.
  template <int kMembers, int kWidth, typename Body>
  [[gnu::always_inline]] static void Slide(const float* const* reached, int member, int64_t c,
                                           int64_t lanes, const Body& body) {
#pragma unroll
    for (int i = 0; i < kWidth + kPixels - 1; ++i) {
      const V all = LoadSome(reached[i] + c, lanes);
      V x;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) x[lane] = all[lane - lane % kMembers + member];
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        if (i >= p && i - p < kWidth) body(p, i - p, x);
      }
    }
  }

  static void SumProducts(const PixelBlock& given) {
    const PixelBlock block = given;
    ForChannels(block, [&]<int kMembers, int kWidth, int kVectors>(
                           int64_t c, int64_t pixel, int64_t reach,
                           int64_t lanes) __attribute__((always_inline)) {
      V sums[kVectors][kPixels] = {};
#pragma nounroll
      for (int64_t run = 0; run < block.runs; ++run) {
#pragma unroll
        for (int turn = 0; turn < kMembers * kVectors; ++turn) {
          const int member = turn / kVectors;
          const int j = turn % kVectors;
          const int64_t own = member * block.member_step + c + j * kLanes;
          V taps[kWidth];
#pragma unroll
          for (int t = 0; t < kWidth; ++t)
            taps[t] = LoadSome(block.taps[run * kWidth + t] + own, lanes);
          Slide<kMembers, kWidth>(block.reached + run * (kWidth + kPixels - 1), member,
                                  reach + j * kLanes, lanes,
                                  [&](int p, int t, V x) { sums[j][p] += x * taps[t]; });
          // Keeps the compiler from holding what it read for the next member, without registers.
          if (kMembers > 1) asm volatile("" ::: "memory");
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
    ForChannels(block, [&]<int kMembers, int kWidth, int kVectors>(
                           int64_t c, int64_t pixel, int64_t reach,
                           int64_t lanes) __attribute__((always_inline)) {
      V factors[kVectors][kPixels];
#pragma unroll
      for (int i = 0; i < kPixels * kVectors; ++i)
        factors[i % kVectors][i / kVectors] =
            LoadSome(block.pixels[i / kVectors] + pixel + i % kVectors * kLanes, lanes);
#pragma nounroll
      for (int64_t run = 0; run < block.runs; ++run) {
        float* const* taps = block.taps + run * kWidth;
#pragma unroll
        for (int turn = 0; turn < kMembers * kVectors; ++turn) {
          const int member = turn / kVectors;
          const int j = turn % kVectors;
          const int64_t own = member * block.member_step + c + j * kLanes;
          V sums[kWidth];
#pragma unroll
          for (int t = 0; t < kWidth; ++t) sums[t] = LoadSome(taps[t] + own, lanes);
          Slide<kMembers, kWidth>(block.reached + run * (kWidth + kPixels - 1), member,
                                  reach + j * kLanes, lanes,
                                  [&](int p, int t, V x) { sums[t] += x * factors[j][p]; });
#pragma unroll
          for (int t = 0; t < kWidth; ++t) StoreSome(taps[t] + own, sums[t], lanes);
        }
      }
    });
  }
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_VECTOR_DEPTHWISE_H_
