#include "passes/training/conditional_update.h"

#include "ops/collectives.h"
#include "ops/core/addressing.h"
#include "ops/pointwise.h"

namespace lockstep {

void updateOnlyIf(Builder& b, UpdateOp update, mlir::Value condition) {
  b.moveBefore(update);
  const Tensor state = b(update.getState());
  const Tensor next = b(update.getValue());
  // Each rank chooses for its own shard, before that is gathered.
  auto whole = baseOf(next.value()).getDefiningOp<UnshardFlatOp>();
  const Tensor chosen =
      whole && isDense(next.value())
          ? unshardFlat(select(b(condition), b(whole.getOperand()), shardFlat(state)),
                        state.shape())
          : select(b(condition), next, state);
  update.getValueMutable().assign(chosen.value());
}

}  // namespace lockstep
