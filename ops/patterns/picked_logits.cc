// A loss picks one element of each wide row, and its gradient sweeps the whole row. As a masked
// sum, the pick joins that sweep, which can then write the gradient over the row. A gather would
// read the row afterwards, and so keep both in memory.

#include "ops/generators.h"
#include "ops/indexing_ops.h"
#include "ops/pointwise.h"
#include "ops/pointwise_ops.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"

namespace lockstep {

void GatherOp::tune(Builder& b, const RewriteOptions&) {
  constexpr int64_t kLeastWidth = 2048;
  const Tensor rows = b(getOperand());
  const int64_t last = rows.rank() - 1;
  if (getAxis() != last || getBatch() != last || b(getIndex()).rank() != last ||
      rows.dim(last).constant().value_or(0) < kLeastWidth || !isFloat(rows.element()) ||
      !getOperand().getDefiningOp<SubOp>())
    return;
  const bool swept = llvm::any_of(getIndex().getUsers(), [&](mlir::Operation* user) {
    return llvm::isa<BroadcastOp>(user) && b(user->getResult(0)).shape() == rows.shape();
  });
  if (!swept) return;
  const Tensor picked = equal(iota(b, rows.shape(), last), unreduce(b(getIndex()), rows, last));
  replaceAllUsesWith(sum(select(picked, rows, 0), last).value());
}

}  // namespace lockstep
