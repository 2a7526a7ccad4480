// Gives every operand of a pointwise op the result's shape, through an ls.broadcast that lists its
// axes. They follow from the symbolic shapes alone, so they hold for every size at run time, and
// the gradient never has to guess them from sizes that happen to be 1.

#include "ops/views.h"
#include "passes/passes.h"

namespace lockstep {

void resolveBroadcasts(Pass& pass) {
  for (mlir::Operation* op : pass.ops()) {
    if (!op->hasTrait<Pointwise>()) continue;
    pass.b.moveBefore(op);
    broadcastOperands(pass.b, op);
  }
  removeDeadOps(pass.body());
}

}  // namespace lockstep
