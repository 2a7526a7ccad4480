#include "passes/passes.h"

#include <array>

#include "ops/kernel/kernel.h"

namespace lockstep {

llvm::ArrayRef<Stage> sharedStages() {
  static constexpr auto kStages = std::to_array<Stage>({
      {"configure", "Apply the recipe's batch axes, and choose training or evaluation", configure},
      {"infer-shapes", "Unify sizes, and turn what stays unknown into checks", inferShapes},
      {"legalize-views", "Decide which views alias, and make writes pure", legalizeViews},
      {"find-attention", "Give attention that was written out to the library", findAttention},
      {"hoist-slices", "Take slices before transposes, so that gradients lie as their tensors do",
       hoistSlices},
      {"resolve-broadcasts", "Spell out each broadcast with its axes", resolveBroadcasts},
      {"differentiate", "Append the backward pass", differentiate},
      {"decompose", "Replace composite ops by their parts", decompose},
      {"recompute", "Compute the chosen modules' activations again for the backward pass",
       recompute},
      {"separate-micro-batches", "Make each micro-batch a batch of its own, if the recipe says so",
       separateMicroBatches},
      {"add-optimizer", "Append clipping and the update", addOptimizer},
      {"guard-updates", "For a GPU, make each update depend on the checks", guardUpdates},
      {"shard-weights", "At ZeRO stage 3, keep each rank's run of the parameters", shardWeights},
      {"simplify", "Fold identities, share equal ops and drop dead ones", simplify},
      {"propagate-placements", "Mark each tensor split, replicated or partial",
       propagatePlacements},
      {"micro-batch", "Work on a few rows at a time, with the whole batch's result", microBatch},
      {"insert-collectives", "Turn changes of placement into bucketed collectives",
       insertCollectives},
      {"partition", "Rewrite the program as one rank sees it", partition},
      {"schedule-gathers", "Gather sharded weights just ahead of their uses", scheduleGathers},
      {"nest-pieces", "Join the pieces of a long concatenation a few at a time", nestPieces},
      {"tune-library-calls", "Give products their epilogues, and a GPU channels-last filters",
       tuneLibraryCalls},
      {"lower-precision", "Take products, convolutions and attention in half precision",
       lowerPrecision},
      {"assign-layouts", "Compute each tensor in the order in which its operands lie",
       assignLayouts},
      {"fuse", "Choose what is stored, and group the rest into kernels", fuse},
      {"lower-fusions", "Turn fusions into loop nests with scalar bodies", lowerFusions,
       kernel::registerDialects},
      {"batch-launches", "For a GPU, update many parameters in one launch", batchLaunches},
      {"plan-buffers", "Reuse buffers in place, and free each after its last use", planBuffers},
  });
  return kStages;
}

llvm::DenseSet<mlir::Value> computedFrom(mlir::Block& body,
                                         llvm::function_ref<bool(StateOp)> counts) {
  llvm::DenseSet<mlir::Value> found;
  for (mlir::Operation& op : body) {
    auto state = llvm::dyn_cast<StateOp>(op);
    if (state ? counts(state)
              : llvm::any_of(op.getOperands(), [&](mlir::Value x) { return found.contains(x); })) {
      found.insert_range(op.getResults());
    }
  }
  return found;
}

}  // namespace lockstep
