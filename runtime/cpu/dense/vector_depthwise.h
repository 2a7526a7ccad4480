// The innermost loops of depthwise.cc.

#ifndef RUNTIME_CPU_DENSE_VECTOR_DEPTHWISE_H_
#define RUNTIME_CPU_DENSE_VECTOR_DEPTHWISE_H_

#include "runtime/cpu/dense/routines.h"
#include "runtime/cpu/dense/vectors.h"

namespace lockstep::runtime::dense {

template <typename Set>
struct VectorDepthwise : Vectors<Set> {
  using V = Vectors<Set>::Floats;
  using Vectors<Set>::LoadSome, Vectors<Set>::StoreSome;
  static constexpr int64_t kLanes = Set::kLanes;

  // Calls `body` for blocks of a run, with their pixels and vectors as constants, the first pixel,
  // the first channel, and the lanes of a vector that count.
  template <typename Body>
  [[gnu::always_inline]] static void ForBlocks(const PixelRun& run, const Body& body) {
    const auto across = [&]<int kPixels, int kVectors>(int64_t p) __attribute__((always_inline)) {
      int64_t c = 0;
      for (; c + kVectors * kLanes <= run.channels; c += kVectors * kLanes)
        body.template operator()<kPixels, kVectors>(p, c, kLanes);
      for (; c < run.channels; c += kLanes)
        body.template operator()<kPixels, 1>(p, c, run.channels - c);
    };
    int64_t p = 0;
    for (; p + 4 <= run.pixels; p += 4) across.template operator()<4, 2>(p);
    for (; p < run.pixels; ++p) across.template operator()<1, 4>(p);
  }

  // Asks for what the next block of pixels will need.
  template <int kPixels, int kVectors>
  [[gnu::always_inline]] static void PrefetchNext(const float* block, int64_t step) {
#pragma unroll
    for (int p = kPixels; p < 2 * kPixels; ++p) {
      for (int j = 0; j < kVectors * kLanes; j += kLine)
        __builtin_prefetch(block + p * step + j, 0, 2);
    }
  }

  static void SumProducts(const float* const* x, const float* const* y, const PixelRun& run,
                          float* out) {
    const auto [pixels, taps, channels, step] = run;
    ForBlocks(run, [=]<int kPixels, int kVectors>(int64_t p, int64_t c,
                                                  int64_t lanes) __attribute__((always_inline)) {
      V sums[kPixels * kVectors] = {};
      if (taps > 0) PrefetchNext<kPixels, kVectors>(x[taps - 1] + p * step + c, step);
      PrefetchNext<kPixels, kVectors>(out + p * channels + c, channels);
      for (int64_t i = 0; i < taps; ++i) {
        const float* from = x[i] + p * step + c;
#pragma unroll
        for (int j = 0; j < kPixels * kVectors; ++j) {
          const int64_t lane = j / kPixels * kLanes;
          sums[j] +=
              LoadSome(from + j % kPixels * step + lane, lanes) * LoadSome(y[i] + c + lane, lanes);
        }
      }
#pragma unroll
      for (int j = 0; j < kPixels * kVectors; ++j)
        StoreSome(out + (p + j % kPixels) * channels + c + j / kPixels * kLanes, sums[j], lanes);
    });
  }

  static void AddProducts(const float* const* x, const float* y, const PixelRun& run,
                          float* const* out) {
    const auto [pixels, taps, channels, step] = run;
    ForBlocks(run, [=]<int kPixels, int kVectors>(int64_t p, int64_t c,
                                                  int64_t lanes) __attribute__((always_inline)) {
      V factors[kPixels * kVectors];
      if (taps > 0) PrefetchNext<kPixels, kVectors>(x[taps - 1] + p * step + c, step);
      PrefetchNext<kPixels, kVectors>(y + p * channels + c, channels);
#pragma unroll
      for (int j = 0; j < kPixels * kVectors; ++j)
        factors[j] = LoadSome(y + (p + j % kPixels) * channels + c + j / kPixels * kLanes, lanes);
      for (int64_t i = 0; i < taps; ++i) {
        const float* from = x[i] + p * step + c;
        float* to = out[i] + c;
#pragma unroll
        for (int j = 0; j < kVectors; ++j) {
          V sum = LoadSome(to + j * kLanes, lanes);
#pragma unroll
          for (int k = 0; k < kPixels; ++k)
            sum += LoadSome(from + k * step + j * kLanes, lanes) * factors[j * kPixels + k];
          StoreSome(to + j * kLanes, sum, lanes);
        }
      }
    });
  }
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_CPU_DENSE_VECTOR_DEPTHWISE_H_
