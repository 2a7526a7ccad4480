// Under mixed precision, keeps in half precision what lies between library calls, where that halves
// the memory that a step moves and autocast would do the same.

#ifndef PASSES_HALF_ACTIVATIONS_H_
#define PASSES_HALF_ACTIVATIONS_H_

#include "llvm/ADT/DenseSet.h"
#include "passes/stage.h"

namespace lockstep {

// Rounds to bf16 each sum of two separate bf16 activations, such as a residual connection between
// convolutions, or its gradient. The choice follows from the ops alone, so a sum that is computed
// twice is rounded alike.
void roundResidualSums(Pass& pass);

// Has the `stored` float32 tensors whose every element is a half-precision number stored as such.
// This changes no result.
void narrowExactTensors(Pass& pass, llvm::DenseSet<mlir::Value>& stored);

}  // namespace lockstep

#endif  // PASSES_HALF_ACTIVATIONS_H_
