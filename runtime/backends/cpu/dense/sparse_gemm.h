// Products on one thread that leave out the zeros of one operand. The result is the dense product's
// but for the order of its sums: a zero that meets an infinity or a NaN is not left out.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_SPARSE_GEMM_H_
#define RUNTIME_BACKENDS_CPU_DENSE_SPARSE_GEMM_H_

#include <optional>
#include "runtime/backends/cpu/dense/gemm.h"
#include "runtime/backends/cpu/dense/zeros.h"

namespace lockstep::runtime::dense {

// A's rows in memory, which are its columns if it is transposed. Null if the product uses each too
// little to look for empty ones.
std::optional<Rows> RowsWorthSkipping(const Matrix& a, const Extents& size);

class SparseGemm {
 public:
  explicit SparseGemm(const Routines& routines)
      : routines_(routines),
        gemm_(routines),
        word_(routines.word),
        width_(kStrip * routines.lanes) {}

  // Leaves to Gemm whatever has few zeros.
  void Multiply(const Matrix& a, const Matrix& b, const Extents& size, const Result& c) const;

 private:
  [[nodiscard]] bool Repays(const Extents& size) const;

  // Each is false, and does nothing, if it finds little to leave out.
  bool SkipRows(const Matrix& a, const Matrix& b, const Extents& size, const Result& c) const;
  bool SkipDepth(const Matrix& a, const Matrix& b, const Extents& size, const Result& c) const;
  void SkipElements(const Matrix& a, const Matrix& b, const Extents& size, const Result& c) const;
  void SkipLeft(const Matrix& a, const Matrix& b, const Extents& size, const Result& c) const;
  void SkipRight(const Matrix& a, const Matrix& b, const Extents& size, const Result& c) const;
  void MultiplyBlock(const Matrix& a, const Matrix& b, const Extents& size, const Result& c) const;

  const Routines& routines_;
  const Gemm gemm_;
  const int64_t word_, width_;  // of a strip
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_SPARSE_GEMM_H_
