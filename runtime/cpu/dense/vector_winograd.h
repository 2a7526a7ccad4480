// The transforms of winograd.cc.

#ifndef RUNTIME_CPU_DENSE_VECTOR_WINOGRAD_H_
#define RUNTIME_CPU_DENSE_VECTOR_WINOGRAD_H_

#include "runtime/cpu/dense/routines.h"
#include "runtime/cpu/dense/vectors.h"

namespace lockstep::runtime::dense {

template <typename Set>
struct VectorWinograd : Vectors<Set> {
  using V = Vectors<Set>::Floats;
  using Vectors<Set>::Least, Vectors<Set>::Load, Vectors<Set>::Store;
  static constexpr int64_t kLanes = Set::kLanes;

  // Each gives term `i` along one axis.
  static V InputRule(const V* x, int i) {
    return i == 0 ? x[0] - x[2] : i == 1 ? x[1] + x[2] : i == 2 ? x[2] - x[1] : x[1] - x[3];
  }
  static V FilterRule(const V* x, int i) {
    return i == 0 ? x[0] : i == 3 ? x[2] : (x[0] + x[2] + (i == 1 ? x[1] : -x[1])) * 0.5F;
  }
  static V OutputRule(const V* x, int i) {
    return i == 0 ? x[0] + x[1] + x[2] : x[1] - x[2] - x[3];
  }
  // The transposes of the last two.
  static V GradientRule(const V* x, int i) {
    return i == 0 ? x[0] : i == 1 ? x[0] + x[1] : i == 2 ? x[0] - x[1] : -x[1];
  }
  static V TapRule(const V* x, int i) {
    return i == 1 ? (x[1] - x[2]) * 0.5F : (x[1] + x[2]) * 0.5F + x[i == 0 ? 0 : 3];
  }

  // Applies the rule along both axes of a square.
  template <int kIn, int kOut, auto kRule, typename From, typename To>
  [[gnu::always_inline]] static void Transform(const From& from, const To& to) {
    V half[kOut][kIn];
#pragma unroll
    for (int j = 0; j < kIn; ++j) {
      V column[kIn];
#pragma unroll
      for (int i = 0; i < kIn; ++i) column[i] = Load(from(i * kIn + j));
#pragma unroll
      for (int i = 0; i < kOut; ++i) half[i][j] = kRule(column, i);
    }
#pragma unroll
    for (int i = 0; i < kOut * kOut; ++i) Store(to(i), kRule(half[i / kOut], i % kOut));
  }

  template <int kIn, auto kRule>
  static void Spread(const float* const* pixels, int64_t count, float* to, int64_t term,
                     int64_t run, int64_t jump) {
    for (int64_t first = 0; first < count; first += run, to += jump) {
      for (int64_t c = 0; c < Least(run, count - first); c += kLanes) {
        Transform<kIn, 4, kRule>([&](int i) { return pixels[i] + first + c; },
                                 [&](int i) { return to + i * term + c; });
      }
    }
  }

  static void SpreadFilter(const float* taps, int64_t tap, int64_t count, float* to, int64_t term) {
    for (int64_t c = 0; c < count; c += kLanes)
      Transform<3, 4, FilterRule>([&](int i) { return taps + i * tap + c; },
                                  [&](int i) { return to + i * term + c; });
  }

  static void GatherOutput(const float* from, int64_t term, int64_t count, float* const* pixels) {
    for (int64_t c = 0; c < count; c += kLanes)
      Transform<4, 2, OutputRule>([&](int i) { return from + i * term + c; },
                                  [&](int i) { return pixels[i] + c; });
  }

  static void GatherFilter(const float* from, int64_t term, int64_t count, float* taps,
                           int64_t tap) {
    for (int64_t c = 0; c < count; c += kLanes)
      Transform<4, 3, TapRule>([&](int i) { return from + i * term + c; },
                               [&](int i) { return taps + i * tap + c; });
  }
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_CPU_DENSE_VECTOR_WINOGRAD_H_
