// Products of two float32 matrices on one thread.
//
// A block of B is packed to stay in the second-level cache, and each sliver of A, in the first, is
// swept across it. Nothing is generated or prepared for a shape, so new sizes cost nothing.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_GEMM_H_
#define RUNTIME_BACKENDS_CPU_DENSE_GEMM_H_

#include <algorithm>
#include <array>
#include "runtime/backends/cpu/dense/routines.h"
#include "runtime/base/rounding.h"

namespace lockstep::runtime::dense {

// A stride of an odd number of lines, so that rows do not evict each other.
inline int64_t OddLines(int64_t floats) { return RoundUp(floats, kLine) | kLine; }

// The length of the fewest equal pieces of at most `most`, rounded up.
inline int64_t Piece(int64_t total, int64_t most, int64_t unit) {
  return RoundUp(CeilDiv(total, CeilDiv(total, most)), unit);
}

// One of the two strides is 1, unless its axis has a single element. The other axis may have picks,
// as Lines do.
struct Matrix {
  [[nodiscard]] Matrix From(int64_t i, int64_t j) const {
    Matrix rest = *this;
    rows != nullptr ? void(rest.rows += i) : void(rest.data += i * row);
    columns != nullptr ? void(rest.columns += j) : void(rest.data += j * column);
    return rest;
  }
  [[nodiscard]] Matrix Transposed() const { return {data, column, row, columns, rows}; }
  [[nodiscard]] const float* At(int64_t i, int64_t j) const {
    return data + (rows != nullptr ? rows[i] : i) * row +
           (columns != nullptr ? columns[j] : j) * column;
  }
  [[nodiscard]] Lines Rows() const { return {data, row, rows}; }

  const float* data;
  int64_t row, column;
  const int32_t *rows = nullptr, *columns = nullptr;
};

struct Extents {
  int64_t m, n, k;
};

// B as Routines::multiply reads it, with `depth` rows.
struct Packed {
  const float* data;
  int64_t depth;
};

// Where a thread packs its operands. A call's workspace would do, but that is memory which another
// thread may have written last, and would first have to leave that one's cache.
struct alignas(64) Scratch {
  static Scratch& OfThisThread();

  std::array<float, 128 * 1024> packed;
  std::array<float, 256 * 144> result;  // for Gemm's callers
  std::array<float, 256 * 128> gathered;
};

class Gemm {
 public:
  explicit Gemm(const Routines& routines) : routines_(routines) {}

  [[nodiscard]] int64_t PackedFloats(int64_t k, int64_t n) const {
    return RoundUp(k * RoundUp(n, routines_.panel), kLine);
  }
  Packed Pack(const Matrix& b, int64_t k, int64_t n, float* to) const;
  // May use just the first rows and columns of `b`.
  void Multiply(const Matrix& a, const Packed& b, const Extents& size, const Result& c) const;

  // Picks may be of the rows of `a` and `c`, or of the columns of `a` and the rows of `b`.
  void Multiply(const Matrix& a, const Matrix& b, const Extents& size, const Result& c) const;

 private:
  template <typename Visit>
  void ForEachBlock(const Extents& size, const Result& c, const Visit& visit) const;
  [[nodiscard]] Extents BlockOf(const Extents& size) const;
  [[nodiscard]] Upcoming During(const Extents& size, Upcoming upcoming) const;
  // `then` is what the next block will pack first.
  void MultiplyBlock(const Matrix& a, const Packed& b, const Extents& size, Result c,
                     const Upcoming& then = {}) const;
  [[nodiscard]] bool PrefersTransposed(const Matrix& a, const Matrix& b, const Extents& size,
                                       const Result& c) const;
  void MultiplyTransposed(const Matrix& a, const Matrix& b, const Extents& size,
                          const Result& c) const;
  void MultiplyUnpacked(const Matrix& a, const Matrix& b, const Extents& size,
                        const Result& c) const;

  const Routines& routines_;
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_GEMM_H_
