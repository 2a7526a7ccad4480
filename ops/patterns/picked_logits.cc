#include "ops/patterns/picked_logits.h"

#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/pointwise_ops.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"

namespace lockstep {

Tensor pickBySum(Builder& b, GatherOp op) {
  constexpr int64_t kLeastWidth = 2048;
  const Tensor rows = b(op.getOperand());
  const Tensor index = b(op.getIndex());
  const int64_t last = rows.rank() - 1;
  if (op.getAxis() != last || op.getBatch() != last || index.rank() != last ||
      rows.dim(last).constant().value_or(0) < kLeastWidth || !isFloat(rows.element()) ||
      !rows.value().getDefiningOp<SubOp>())
    return {};
  const bool swept = llvm::any_of(index.value().getUsers(), [&](mlir::Operation* user) {
    return llvm::isa<BroadcastOp>(user) && b(user->getResult(0)).shape() == rows.shape();
  });
  if (!swept) return {};
  b.moveBefore(op);
  const Tensor picked = equal(iota(b, rows.shape(), last), unreduce(index, rows, last));
  const Tensor total = sum(select(picked, rows, 0), last);
  op.replaceAllUsesWith(total.value());
  return total;
}

void GatherOp::tune(Builder& b, const RewriteOptions&) { pickBySum(b, *this); }

}  // namespace lockstep
