// Has an op on half-precision tensors compute in float32, and round its results once.

#ifndef PASSES_PRECISION_WIDENING_H_
#define PASSES_PRECISION_WIDENING_H_

#include "ops/core/builder.h"

namespace lockstep {

// Whether the op does arithmetic of its own on a half-precision operand. Views, casts and library
// calls do not.
bool computesOnHalves(mlir::Operation* op);

// Puts casts before and after the op.
void widen(Builder& b, mlir::Operation* op);

// Gives the op's results the element types that its operands now call for, and casts them back for
// their users.
void retypeResults(Builder& b, mlir::Operation* op);

}  // namespace lockstep

#endif  // PASSES_PRECISION_WIDENING_H_
