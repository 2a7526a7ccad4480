// An exponential moving average of each weight that training changes, in float32 at least. It
// starts from the weight as it is before the first step that covers it.

#include "ops/collectives.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/precision.h"
#include "passes/training/optimizer.h"

namespace lockstep {

// python/lockstep/_loader.py and runtime/checkpoint/states.cc know the states' names.
void averageWeights(Pass& pass, Schedule& schedule) {
  Builder& b = pass.b;
  const Tensor rate = 1 - schedule.hyperparameter("ema", pass.recipe.ema.value_or(0));
  llvm::DenseMap<mlir::Value, mlir::Value> nextOf;
  for (UpdateOp op : pass.body().getOps<UpdateOp>()) nextOf[op.getState()] = op.getValue();
  for (StateOp state : llvm::to_vector(pass.body().getOps<StateOp>())) {
    const bool isWeight = state.getKind() == "parameter" || state.getKind() == "buffer";
    if (!isWeight || !isFloat(state.getType().getElement()) ||
        !(state.getTrainable() || state.getAveraged() || nextOf.contains(state)))
      continue;
    const bool sharded = isSharded(pass.recipe, state);
    auto part = [&](mlir::Value x) { return widened(sharded ? shardFlat(b(x)) : b(x)); };
    const Tensor next = part(nextOf.lookup_or(state, state.getResult()));
    const Tensor average = addState(b, ("optimizer.average." + state.firstName()).str(),
                                    "optimizer", state.getType().with(next.element()), 0);
    if (sharded) shardState(average.value().getDefiningOp<StateOp>());
    const Tensor started = addState(b, ("optimizer.has_average." + state.firstName()).str(),
                                    "optimizer", TensorType::of(b.getI1Type(), {}), 0);
    const Tensor old = select(started, average, part(state));
    update(average, old + (next - old) * cast(rate, next.element()));
    update(started, fullLike(started, 1));
  }
}

}  // namespace lockstep
