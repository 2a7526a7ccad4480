// The innermost loops of sparse_gemm.cc.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_VECTOR_SPARSE_H_
#define RUNTIME_BACKENDS_CPU_DENSE_VECTOR_SPARSE_H_

#include "runtime/backends/cpu/dense/routines.h"
#include "runtime/backends/cpu/dense/vectors.h"

namespace lockstep::runtime::dense {

template <typename Set>
struct VectorSparse : Vectors<Set> {
  using V = Vectors<Set>::Floats;
  using Vectors<Set>::Least, Vectors<Set>::Load, Vectors<Set>::LoadSome, Vectors<Set>::Store;
  static constexpr int64_t kLanes = Set::kLanes;
  static constexpr int64_t kWidth = kStrip * kLanes;
  // So that a strip of B fills at most half of the smallest first-level cache.
  static constexpr int64_t kWord = kLanes > 8 ? 32 : 64;

  template <typename Body>
  [[gnu::always_inline]] static void ForVectors(const Body& body) {
#pragma unroll
    for (int j = 0; j < kStrip; ++j) body(j);
  }

  // A bit for each lane. A NaN has its bit set.
  [[gnu::always_inline]] static uint64_t NotZero(V x) {
    // NOLINTNEXTLINE(modernize-use-using): an alias would lose the attribute.
    typedef bool Bits __attribute__((ext_vector_type(Set::kLanes)));
    const Bits bits = __builtin_convertvector(x != 0, Bits);
    uint16_t number = 0;
    __builtin_memcpy(&number, &bits, sizeof(Bits));
    return number & ((1U << kLanes) - 1);
  }

  static void MultiplyStrip(const Strip& strip) {
    constexpr int64_t kRowsAhead = 4;
    const auto [first, a_row, marks, always, b, c, m] = strip;
    for (int64_t i = 0; i < m; ++i) {
      const float* a = first + c.RowNumber(i) * a_row;
      float* out = c.data + c.RowNumber(i) * c.row;
#pragma unroll
      for (int64_t j = 0; j < kWidth; j += kLine)
        __builtin_prefetch(out + kRowsAhead * c.row + j, 1);
      V sums[kStrip] = {};
      for (uint64_t left = marks[i] | always; left != 0; left &= left - 1) {
        const int64_t step = __builtin_ctzll(left);
        const float* row = b + step * kWidth;
        asm("" : "+r"(row));  // An index in the address would cost Intel's processors a slot.
        ForVectors([&](int j) { sums[j] += a[step] * Load(row + j * kLanes); });
      }
      if (c.accumulate) ForVectors([&](int j) { sums[j] += Load(out + j * kLanes); });
      if (c.bias != nullptr) ForVectors([&](int j) { sums[j] += Load(c.bias + j * kLanes); });
      if (c.relu) ForVectors([&](int j) { sums[j] = sums[j] < 0 ? V(0) : sums[j]; });
      ForVectors([&](int j) { Store(out + j * kLanes, sums[j]); });
    }
  }

  static void Mark(Lines rows, int64_t m, int64_t k, uint64_t* marks) {
    for (int64_t i = 0; i < m; ++i) {
      const float* from = rows[i];
      const float* ahead = rows[i + 4];
      for (int64_t first = 0; first < k; first += kWord) {
        uint64_t mark = 0;
        if (first + kWord <= k) {
#pragma unroll
          for (int64_t j = 0; j < kWord; j += kLanes) {
            if (j % kLine == 0) __builtin_prefetch(ahead + first + j, 0, 2);
            mark |= NotZero(Load(from + first + j)) << j;
          }
        } else {
          for (int64_t j = 0; first + j < k; j += kLanes)
            mark |= NotZero(LoadSome(from + first + j, k - first - j)) << j;
        }
        marks[first / kWord * m + i] = mark;
      }
    }
  }

  static bool Vanishes(const float* from, int64_t row, int64_t m, int64_t n, float factor) {
    using Ints = Vectors<Set>::Ints;
    Ints bits = 0;
    for (int64_t i = 0; i < m; ++i, from += row) {
      int64_t j = 0;
#pragma unroll 4
      for (; j + kLanes <= n; j += kLanes)
        bits |= __builtin_bit_cast(Ints, factor * Load(from + j));
      if (j < n) bits |= __builtin_bit_cast(Ints, factor * LoadSome(from + j, n - j));
    }
    return (__builtin_reduce_or(bits) & INT32_MAX) == 0;
  }
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_VECTOR_SPARSE_H_
