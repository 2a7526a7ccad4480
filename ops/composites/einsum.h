// Sums of products over labelled axes, as matrix products.

#ifndef OPS_COMPOSITES_EINSUM_H_
#define OPS_COMPOSITES_EINSUM_H_

#include <string>
#include "ops/composites/axes.h"
#include "ops/core/builder.h"

namespace lockstep {

// A label for each axis of each operand, and of the result.
struct Equation {
  llvm::SmallVector<Axes> inputs;
  Axes output;
};

// From text such as "bij,bjk->bik".
Equation readEquation(std::string equation, const Tensors& operands);

// Contracts the operands from left to right.
Tensor einsum(const Tensors& operands, llvm::ArrayRef<Axes> inputs, const Axes& output);

// Sums over the axes `ofA`, each paired with its place in `ofB`.
Tensor tensorDot(const Tensor& a, const Tensor& b, const Axes& ofA, const Axes& ofB);

}  // namespace lockstep

#endif  // OPS_COMPOSITES_EINSUM_H_
