// The transforms that winograd.h describes.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_VECTOR_WINOGRAD_H_
#define RUNTIME_BACKENDS_CPU_DENSE_VECTOR_WINOGRAD_H_

#include "runtime/backends/cpu/dense/routines.h"
#include "runtime/backends/cpu/dense/vectors.h"

namespace lockstep::runtime::dense {

// Along one axis, for so many outputs. Each rule gives element `i` of its result. Gradient and Tap
// are the transposes of Output and Filter.
template <typename Set, int kOutputs>
struct WinogradRules;

// From the points 0, 1, -1 and infinity.
template <typename Set>
struct WinogradRules<Set, 2> {
  using V = Vectors<Set>::Floats;

  static V Input(const V* x, int i) {
    return i == 0 ? x[0] - x[2] : i == 1 ? x[1] + x[2] : i == 2 ? x[2] - x[1] : x[1] - x[3];
  }
  static V Filter(const V* x, int i) {
    return i == 0 ? x[0] : i == 3 ? x[2] : (x[0] + x[2] + (i == 1 ? x[1] : -x[1])) * 0.5F;
  }
  static V Output(const V* x, int i) { return i == 0 ? x[0] + x[1] + x[2] : x[1] - x[2] - x[3]; }
  static V Gradient(const V* x, int i) {
    return i == 0 ? x[0] : i == 1 ? x[0] + x[1] : i == 2 ? x[0] - x[1] : -x[1];
  }
  static V Tap(const V* x, int i) {
    return i == 1 ? (x[1] - x[2]) * 0.5F : (x[1] + x[2]) * 0.5F + x[i == 0 ? 0 : 3];
  }
};

// From the points 0, a, -a, b, -b and infinity. These round less than the usual 1 and 2.
template <typename Set>
struct WinogradRules<Set, 4> {
  using V = Vectors<Set>::Floats;
  static constexpr float kA = 1.5F, kB = 0.625F;
  static constexpr float kSum = kA * kA + kB * kB, kProduct = kA * kA * kB * kB;

  // These three are of the points 1 to 4.
  static constexpr float Point(int i) { return (i <= 2 ? kA : kB) * (i % 2 == 1 ? 1 : -1); }
  static constexpr float Square(int i) { return Point(i) * Point(i); }
  static constexpr float Weight(int i) { return 0.5F / (Square(i) * (2 * Square(i) - kSum)); }

  // The terms of a point and of its opposite, for a power of that point.
  [[gnu::always_inline]] static V Pair(const V* x, int i, int power) {
    return power % 2 == 0 ? x[i] + x[i + 1] : x[i] - x[i + 1];
  }
  static constexpr float Power(int i, int power) {
    return (power % 2 == 1 ? Point(i) : 1) * (power >= 2 ? Square(i) : 1);
  }

  [[gnu::always_inline]] static V Input(const V* x, int i) {
    if (i % 5 == 0) return x[i / 5 + 4] - kSum * x[i / 5 + 2] + kProduct * x[i / 5];
    const float other = kSum - Square(i);
    return x[4] - other * x[2] + Point(i) * (x[3] - other * x[1]);
  }
  [[gnu::always_inline]] static V Filter(const V* x, int i) {
    if (i % 5 == 0) return i == 0 ? x[0] * (1 / kProduct) : x[2];
    return (x[0] + Square(i) * x[2]) * Weight(i) + Point(i) * Weight(i) * x[1];
  }
  [[gnu::always_inline]] static V Output(const V* x, int i) {
    const V sum = Power(1, i) * Pair(x, 1, i) + Power(3, i) * Pair(x, 3, i);
    return i == 0 ? sum + x[0] : i == 3 ? sum + x[5] : sum;
  }
  [[gnu::always_inline]] static V Gradient(const V* x, int i) {
    if (i % 5 == 0) return x[i == 0 ? 0 : 3];
    return x[0] + Square(i) * x[2] + Point(i) * (x[1] + Square(i) * x[3]);
  }
  [[gnu::always_inline]] static V Tap(const V* x, int i) {
    const V sum = Power(1, i) * Weight(1) * Pair(x, 1, i) + Power(3, i) * Weight(3) * Pair(x, 3, i);
    return i == 0 ? sum + x[0] * (1 / kProduct) : i == 2 ? sum + x[5] : sum;
  }
};

template <typename Set, int kHeight>
struct VectorWinograd : Vectors<Set> {
  using V = Vectors<Set>::Floats;
  using Vectors<Set>::Least, Vectors<Set>::Load, Vectors<Set>::Store;
  using Down = WinogradRules<Set, kHeight>;
  using Across = WinogradRules<Set, 2>;
  static constexpr int64_t kLanes = Set::kLanes;

  struct Sides {
    int down, across;
  };
  static constexpr Sides kOutputs = {kHeight, 2}, kTerms = {kHeight + 2, 4}, kTaps = {3, 3};

  template <Sides kIn, Sides kOut, auto kDown, auto kAcross, typename From, typename To>
  [[gnu::always_inline]] static void Transform(const From& from, const To& to) {
    V half[kOut.down][kIn.across];
#pragma unroll
    for (int j = 0; j < kIn.across; ++j) {
      V column[kIn.down];
#pragma unroll
      for (int i = 0; i < kIn.down; ++i) column[i] = Load(from(i * kIn.across + j));
#pragma unroll
      for (int i = 0; i < kOut.down; ++i) half[i][j] = kDown(column, i);
    }
#pragma unroll
    for (int i = 0; i < kOut.down * kOut.across; ++i)
      Store(to(i), kAcross(half[i / kOut.across], i % kOut.across));
  }

  template <Sides kIn, auto kDown, auto kAcross>
  static void Spread(const float* const* pixels, int64_t count, float* to, int64_t term,
                     int64_t run, int64_t jump) {
    for (int64_t first = 0; first < count; first += run, to += jump) {
      for (int64_t c = 0; c < Least(run, count - first); c += kLanes) {
        Transform<kIn, kTerms, kDown, kAcross>([&](int i) { return pixels[i] + first + c; },
                                               [&](int i) { return to + i * term + c; });
      }
    }
  }

  static void SpreadFilter(const float* taps, int64_t tap, int64_t count, float* to, int64_t term) {
    for (int64_t c = 0; c < count; c += kLanes)
      Transform<kTaps, kTerms, Down::Filter, Across::Filter>(
          [&](int i) { return taps + i * tap + c; }, [&](int i) { return to + i * term + c; });
  }

  static void GatherOutput(const float* from, int64_t term, int64_t count, float* const* pixels) {
    for (int64_t c = 0; c < count; c += kLanes)
      Transform<kTerms, kOutputs, Down::Output, Across::Output>(
          [&](int i) { return from + i * term + c; }, [&](int i) { return pixels[i] + c; });
  }

  static void GatherFilter(const float* from, int64_t term, int64_t count, float* taps,
                           int64_t tap) {
    for (int64_t c = 0; c < count; c += kLanes)
      Transform<kTerms, kTaps, Down::Tap, Across::Tap>([&](int i) { return from + i * term + c; },
                                                       [&](int i) { return taps + i * tap + c; });
  }

  static constexpr Transforms kTransforms = {
      .height = kHeight,
      .spread_input = Spread<kTerms, Down::Input, Across::Input>,
      .spread_gradient = Spread<kOutputs, Down::Gradient, Across::Gradient>,
      .spread_filter = SpreadFilter,
      .gather_output = GatherOutput,
      .gather_filter = GatherFilter};
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_VECTOR_WINOGRAD_H_
