// Gives each of the optimiser's tensors to the stage that computes its next value. Scalars, such as
// the step's number and the loss scale, stay on every stage, which then all have what follows from
// them.

#include "passes/passes.h"
#include "passes/stages/homes.h"

namespace lockstep {

void assignStates(Pass& pass) {
  applyLayouts(pass);
  const Homes homes(pass);
  for (UpdateOp op : pass.body().getOps<UpdateOp>()) {
    auto state = op.getState().getDefiningOp<StateOp>();
    const std::optional<int64_t> stage = homes.of(op.getValue()).stage;
    if (stage && !state.getStage() && state.getKind() == "optimizer" &&
        state.getType().elements() != 1)
      state.setStageAttr(pass.b.getI64IntegerAttr(*stage));
  }
  applyLayouts(pass);
}

}  // namespace lockstep
