// Kernels load and store half precision, but do no arithmetic on it. So each op in a fusion that
// would gets casts around it. This comes after `fuse`, so that the float32 values exist only in
// registers and weigh on no choice of what to store.

#include "ops/fusion.h"
#include "passes/passes.h"
#include "passes/precision/widening.h"

namespace lockstep {

void widenArithmetic(Pass& pass) {
  for (FusionOp fusion : opsIn<FusionOp>(pass.body())) {
    for (mlir::Operation* op : opsIn(*fusion.getBody())) {
      if (!computesOnHalves(op)) continue;
      if (!llvm::isa<Elemental>(op))
        pass.fail(op, "this op cannot take half precision here", "run decompose first");
      widen(pass.b, op);
    }
    removeDeadOps(*fusion.getBody());
  }
}

}  // namespace lockstep
