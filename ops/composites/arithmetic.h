// Compound arithmetic that several families of ops share. Gradients follow from the primitives, so
// each is written to match PyTorch's at ties and kinks too.
//
// `select` passes a gradient of 0 to the side that it does not take, and 0 times an infinite slope
// is NaN. So a function that is singular on that side is given a harmless argument there, or states
// its own slope.

#ifndef OPS_COMPOSITES_ARITHMETIC_H_
#define OPS_COMPOSITES_ARITHMETIC_H_

#include <limits>

#include "ops/pointwise.h"

namespace lockstep {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The derivative of an elementwise result by one operand.
struct Slope {
  Tensor operand, derivative;
};
// `value`, whose gradients are these and not those of the ops that made it.
Tensor withSlopes(const Tensor& value, llvm::ArrayRef<Slope> slopes);
// `value`, which also gives these tensors a gradient of zeros. To an optimiser that differs from
// no gradient: weight decay and momentum still move the parameter.
Tensor withZeroGradient(const Tensor& value, llvm::ArrayRef<Tensor> operands);

// Python's // and %.
Tensor floorDivide(const Tensor& a, const Tensor& b);
Tensor floorRemainder(const Tensor& a, const Tensor& b);
// Of floats or integers.
Tensor power(const Tensor& x, const Tensor& exponent);
Tensor power(const Tensor& x, double exponent);

// At the bound, the gradient goes to `x`.
inline Tensor atLeast(const Tensor& x, const Operand& bound) {
  return select(less(x, bound), bound, x);
}
inline Tensor atMost(const Tensor& x, const Operand& bound) {
  return select(less(bound, x), bound, x);
}

Tensor isInfinite(const Tensor& x);
// x * log(y), and 0 where x is.
Tensor xLogY(const Tensor& x, const Tensor& y);
Tensor logSigmoid(const Tensor& x);
Tensor vectorNorm(const Tensor& x, double order, llvm::ArrayRef<int64_t> axes);

}  // namespace lockstep

#endif  // OPS_COMPOSITES_ARITHMETIC_H_
