// Products of the rows of a small embedding, which a batch of characters or bytes picks again and
// again.

#ifndef OPS_PATTERNS_REPEATED_ROWS_H_
#define OPS_PATTERNS_REPEATED_ROWS_H_

#include "ops/core/builder.h"

namespace lockstep {

// If `op` is a product of such rows, or one of its two gradients, this gives its result from a
// product that has each row of the table only once. Otherwise it gives null. The program must be
// partitioned.
Tensor withoutRepeatedRows(Builder& b, mlir::Operation* op);

}  // namespace lockstep

#endif  // OPS_PATTERNS_REPEATED_ROWS_H_
