// Changes of placement; see collectives.td.

#ifndef OPS_COLLECTIVES_H_
#define OPS_COLLECTIVES_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/collectives.h.inc"

namespace lockstep {

void addCollectiveOps(GraphDialect& dialect);

// Any tensor as a dispersed vector, and back.
Tensor disperse(const Tensor& x);
Tensor collect(const Tensor& dispersed, llvm::ArrayRef<Size> shape);

// `placed` as this rank's part, and such a part as a tensor of the `placed` type.
Tensor ownPart(const Tensor& placed);
Tensor regardAs(const Tensor& part, TensorType placed);

// Of a tensor that has `held` of the rows of the type `split`, the `count` from `start`.
Tensor takeRows(const Tensor& x, TensorType split, const Size& held, const Size& start,
                const Size& count);
// The transpose of that: the other rows are zeros.
Tensor putRows(const Tensor& x, TensorType split, const Size& held, const Size& start,
               const Size& count);
// The shape of the type `split` with only that many of its rows.
Shape withRows(TensorType split, const Size& rows);

}  // namespace lockstep

#endif  // OPS_COLLECTIVES_H_
