// A scatter that adds to zeros, and whose result is added to another tensor, can add to that tensor
// instead. A tied embedding's gradient so touches only the rows of its tokens.

#include "ops/contraction_ops.h"
#include "ops/core/addressing.h"
#include "ops/generators.h"
#include "ops/patterns/long_lines.h"
#include "ops/patterns/uses.h"
#include "ops/pointwise_ops.h"

namespace lockstep {

void ScatterOp::tune(Builder& b, const RewriteOptions& options) {
  mlir::Value result = getResult();
  Tensor base = b(getBase());
  if (mlir::OpOperand* use = onlyUseBy<AddOp>(result);
      use && use->get() == result && getKind() == "sum" && constantValue(base) == 0 &&
      isFloat(base.element())) {
    base = b(use->getOwner()->getOperand(1 - use->getOperandNumber()));
    result = use->getOwner()->getResult(0);
    b.moveBefore(use->getOwner());
  }
  if (const Tensor divided = options.target.dividesLines ? dividedScatter(*this, base) : Tensor())
    return result.replaceAllUsesWith(divided.value());
  // Other bases, such as a running count, may be too large for the updates to register one by one.
  if (result == getResult() || !base.element().isF32() ||
      !baseOf(base.value()).getDefiningOp<MatMulOp>())
    return;
  mlir::Operation* moved = b.clone(**this);
  moved->setOperand(0, base.value());
  result.replaceAllUsesWith(moved->getResult(0));
}

}  // namespace lockstep
