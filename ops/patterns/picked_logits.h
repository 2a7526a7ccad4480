// A loss picks one element of each wide row, and its gradient sweeps the whole row. As a masked
// sum, the pick joins that sweep, which can then write the gradient over the row. A gather would
// read the row afterwards, and so keep both in memory.

#ifndef OPS_PATTERNS_PICKED_LOGITS_H_
#define OPS_PATTERNS_PICKED_LOGITS_H_

#include "ops/indexing_ops.h"

namespace lockstep {

// Replaces `op` by such a sum, and returns that. Null if `op` is no such pick.
Tensor pickBySum(Builder& b, GatherOp op);

}  // namespace lockstep

#endif  // OPS_PATTERNS_PICKED_LOGITS_H_
