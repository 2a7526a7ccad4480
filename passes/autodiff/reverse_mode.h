// Reverse-mode differentiation, as a function from a block to a block.
//
// It is one walk backwards that asks each op for its operands' gradients. It knows nothing of
// losses or parameters, and its result is made of ordinary ops, so that can be differentiated in
// turn.

#ifndef PASSES_AUTODIFF_REVERSE_MODE_H_
#define PASSES_AUTODIFF_REVERSE_MODE_H_

#include <memory>

#include "ops/core/builder.h"

namespace lockstep {

struct Pullback {
  // Its arguments are the gradients of the outputs. Its ops read the forward block's values, and
  // each has the location of the forward op that it comes from.
  std::unique_ptr<mlir::Block> block;
  // The gradient of each input; null where no output depends on it.
  llvm::SmallVector<mlir::Value> gradients;

  // Moves the ops to the Builder's place, which must come after the forward block's ops, and
  // returns the gradients for these `seeds`.
  llvm::SmallVector<Tensor> inlineAt(Builder& b, mlir::ValueRange seeds) &&;
};

// The inputs may be any values that the block's ops define or read. Throws a ProgramError, with the
// Builder at the op's location, if a gradient would have to pass an op that has no rule.
Pullback pullbackOf(Builder& b, mlir::Block& forward, mlir::ValueRange outputs,
                    mlir::ValueRange inputs);

}  // namespace lockstep

#endif  // PASSES_AUTODIFF_REVERSE_MODE_H_
