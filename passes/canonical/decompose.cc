// Replaces composite ops by their parts, now that the gradient has been taken. One that has a
// sharding rule of its own stays until the program is partitioned, since its parts would not keep
// the rows on their ranks.
//
// An op that combines many half-precision elements is first widened to float32, so that its partial
// results, within a kernel and among the ranks, are never rounded.

#include "passes/passes.h"
#include "passes/precision/widening.h"

namespace lockstep {

void decompose(Pass& pass) {
  for (mlir::Operation* op : pass.ops()) {
    if (computesOnHalves(op) && !llvm::isa<Elemental>(op)) widen(pass.b, op);
  }
  for (Composite op : opsIn<Composite>(pass.body())) {
    if (llvm::isa<Shardable>(*op)) continue;
    pass.b.moveBefore(op);
    replace(op, op.decompose(pass.b));
  }
  removeDeadOps(pass.body());
}

}  // namespace lockstep
