// Changes of placement; see collectives.td.

#ifndef OPS_COLLECTIVES_H_
#define OPS_COLLECTIVES_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/collectives.h.inc"

namespace lockstep {

void addCollectiveOps(GraphDialect& dialect);

// Any tensor as a vector that is split evenly among the ranks, and back.
Tensor shardFlat(const Tensor& x);
Tensor unshardFlat(const Tensor& sharded, llvm::ArrayRef<Size> shape);

Tensor divideRows(const Tensor& vector);

// `placed` as this rank's part, and such a part as a tensor of the `placed` type.
Tensor toLocal(const Tensor& placed);
Tensor fromLocal(const Tensor& part, TensorType placed);

// What one rank does to gather a tensor of the type `split`, of which it has `part`.
Tensor gatherParts(const Tensor& part, TensorType split);

// Of a tensor that has `held` of the rows of the type `split`, the `count` from `start`.
Tensor takeRows(const Tensor& x, TensorType split, const Size& held, const Size& start,
                const Size& count);
// The transpose of that: the other rows are zeros.
Tensor putRows(const Tensor& x, TensorType split, const Size& held, const Size& start,
               const Size& count);
// The shape of the type `split` with that many rows, as an axis of their own after the split one.
// Only that is regrouped, so the others may lie in memory in any order.
Shape exposingRows(TensorType split, const Size& rows);
// The shape of the type `split` with only that many of its rows.
Shape withRows(TensorType split, const Size& rows);

}  // namespace lockstep

#endif  // OPS_COLLECTIVES_H_
