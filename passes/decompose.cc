// Replaces composite ops by their parts, now that the gradient has been taken. One that has a
// sharding rule of its own stays until the program is partitioned, since its parts would not keep
// the rows on their ranks.

#include "passes/passes.h"

namespace lockstep {

void decomposeOp(Builder& b, Composite op) {
  b.moveBefore(op);
  for (auto [result, part] : llvm::zip_equal(op->getResults(), op.decompose(b))) {
    result.replaceAllUsesWith(part.value());
  }
  op.erase();
}

void decompose(Pass& pass) {
  for (Composite op : llvm::make_early_inc_range(pass.body().getOps<Composite>())) {
    if (!llvm::isa<Shardable>(*op)) decomposeOp(pass.b, op);
  }
  removeDeadOps(pass.body());
}

}  // namespace lockstep
