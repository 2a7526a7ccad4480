// ZeRO stage 3: each parameter's state becomes a sharded vector, which the program gathers where
// it read the parameter. The update already works on such vectors, so there the two cancel.

#include "ops/collectives.h"
#include "passes/analysis/parameters.h"
#include "passes/passes.h"

namespace lockstep {

void shardWeights(Pass& pass) {
  if (pass.recipe.zero < 3) return;
  Builder& b = pass.b;
  for (StateOp state : llvm::to_vector(pass.body().getOps<StateOp>())) {
    const TensorType type = state.getType();
    if (!isParameter(state) || type.elements().offset() < 2) continue;
    state->moveBefore(&pass.body(), pass.body().begin());
    const auto uses =
        llvm::map_to_vector(state->getUses(), [](mlir::OpOperand& use) { return &use; });
    state.getResult().setType(type.with(Shape{type.elements()}));
    state.setWholeAttr(ShapeAttr::get(b.getContext(), Shape(type.getShape())));
    b.moveAfter(state);
    const mlir::Value whole = unshardFlat(b(state), type.getShape()).value();
    UpdateOp written;
    for (mlir::OpOperand* use : uses) {
      if (llvm::isa<UpdateOp>(use->getOwner()) && use->getOperandNumber() == 0) {
        written = llvm::cast<UpdateOp>(use->getOwner());
      } else {
        use->set(whole);
      }
    }
    if (!written) continue;
    b.moveBefore(written);
    written.getValueMutable().assign(shardFlat(b(written.getValue())).value());
  }
}

}  // namespace lockstep
