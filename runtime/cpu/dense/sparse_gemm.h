// Products on one thread that leave out the zeros of one operand. A ReLU makes half of an
// activation and of its gradient zeros, and padding makes whole rows so.
//
// The result is the dense product's but for the order of its sums: a zero that meets an infinity or
// a NaN is not left out.

#ifndef RUNTIME_CPU_DENSE_SPARSE_GEMM_H_
#define RUNTIME_CPU_DENSE_SPARSE_GEMM_H_

#include "runtime/cpu/dense/gemm.h"

namespace lockstep::runtime::dense {

class SparseGemm {
 public:
  explicit SparseGemm(const Routines& routines)
      : routines_(routines),
        gemm_(routines),
        word_(routines.word),
        width_(kStrip * routines.lanes) {}

  // Enough for any smaller product too.
  [[nodiscard]] int64_t ScratchFloats(const Extents& size) const;
  // Looks at a sample of each operand, and leaves the product to Gemm unless one has many zeros.
  void Multiply(const Matrix& a, const Matrix& b, const Extents& size, const Result& c,
                float* scratch) const;

 private:
  [[nodiscard]] bool Repays(const Extents& size) const;
  [[nodiscard]] int64_t SkippingFloats(const Extents& size) const;
  void SkipLeft(const Matrix& a, const Matrix& b, const Extents& size, const Result& c,
                float* scratch) const;
  void SkipRight(const Matrix& a, const Matrix& b, const Extents& size, const Result& c,
                 float* scratch) const;
  void MultiplyBlock(const Matrix& a, const Matrix& b, const Extents& size, const Result& c,
                     float* scratch) const;

  const Routines& routines_;
  const Gemm gemm_;
  const int64_t word_, width_;  // of a strip
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_CPU_DENSE_SPARSE_GEMM_H_
