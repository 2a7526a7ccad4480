// The order of the shared passes.

#include <array>

#include "ops/kernel/kernel.h"
#include "passes/passes.h"

namespace lockstep {

llvm::ArrayRef<Stage> sharedStages() {
  static constexpr auto kStages = std::to_array<Stage>({
      {"configure", "Apply the recipe's batch axes, and choose training or evaluation", configure},
      {"infer-shapes", "Unify sizes, and turn what stays unknown into checks", inferShapes},
      {"legalize-views", "Decide which views alias, and make writes pure", legalizeViews},
      {"apply-patterns", "Let each op rewrite the forward pass around it", applyPatterns},
      {"resolve-broadcasts", "Spell out each broadcast with its axes", resolveBroadcasts},
      {"autocast", "Give half-precision types to what mixed precision rounds", autocast},
      {"hoist-from-loops", "Take invariants and products out of the model's loops", hoistFromLoops},
      {"assign-stages", "Give each op of the forward pass to a stage, and each weight",
       assignStages, nullptr, &Recipe::Mesh::pipeline},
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
      {"assign-states", "Give the optimiser's states to the stages that update them", assignStates,
       nullptr, &Recipe::Mesh::pipeline},
      {"place-context", "Split each row of the batch, and whatever follows from it", placeContext,
       nullptr, &Recipe::Mesh::context},
      {"partition-context", "Rewrite the program as one rank of the context axis sees it",
       partitionContext, nullptr, &Recipe::Mesh::context},
      {"place-tensor", "Choose how to split the weights, their work, and what lies between",
       placeTensor, nullptr, &Recipe::Mesh::tensor},
      {"partition-tensor", "Rewrite the program as one rank of the tensor axis sees it",
       partitionTensor, nullptr, &Recipe::Mesh::tensor},
      {"propagate-placements", "Mark each tensor split, replicated or partial",
       propagatePlacements},
      {"accumulate", "For a step over several batches, keep one round of it", accumulate},
      {"micro-batch", "Work on a few rows at a time, with the whole batch's result", microBatch},
      {"cut-stages", "Make a program for each stage, which sends and receives", cutStages, nullptr,
       &Recipe::Mesh::pipeline},
      {"insert-collectives", "Turn changes of placement into bucketed collectives",
       insertCollectives},
      {"partition", "Rewrite the program as one rank sees it", partition},
      {"schedule-gathers", "Gather sharded weights just ahead of their uses", scheduleGathers},
      {"tune-ops", "Let each op take the form that the target runs fastest", tuneOps},
      {"block-rows", "Take logits and their gradient a block of rows at a time", blockRows},
      {"fuse-epilogues", "For a GPU, let products do the work of the kernels beside them",
       fuseEpilogues},
      {"assign-layouts", "Compute each tensor in the order in which its operands lie",
       assignLayouts},
      {"fuse", "Choose what is stored, and group the rest into kernels", fuse},
      {"widen-arithmetic", "Within kernels, compute on half precision as float32", widenArithmetic},
      {"lower-fusions", "Turn fusions into loop nests with scalar bodies", lowerFusions,
       kernel::registerDialects},
      {"batch-launches", "For a GPU, cast or update many parameters in one launch", batchLaunches,
       kernel::registerDialects},
      {"plan-buffers", "Reuse buffers in place, and free each after its last use", planBuffers},
  });
  return kStages;
}

}  // namespace lockstep
