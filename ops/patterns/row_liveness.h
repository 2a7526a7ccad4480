// Finds which rows of each tensor of a forward pass can reach an output.
//
// Like a gradient, that flows backwards. It begins where an op drops rows: a select, a product with
// a mask, a slice that takes one token, or attention that hides keys. It passes only through ops
// that keep rows apart, and that are finite and have a finite slope for any finite operand. So the
// other rows may take any ordinary values, and neither an output nor a gradient changes.

#ifndef OPS_PATTERNS_ROW_LIVENESS_H_
#define OPS_PATTERNS_ROW_LIVENESS_H_

#include "llvm/ADT/DenseMap.h"
#include "ops/patterns/row_mask.h"

namespace lockstep {

// A tensor that is not in the result needs all its rows. The masks' ops are added at the end of
// the block, whose broadcasts must still be implicit.
llvm::DenseMap<mlir::Value, RowMask> findLiveRows(Builder& b, mlir::Block& block);

}  // namespace lockstep

#endif  // OPS_PATTERNS_ROW_LIVENESS_H_
