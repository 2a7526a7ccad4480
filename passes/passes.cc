#include "passes/passes.h"

#include <array>

#include "ops/kernel/kernel.h"

namespace lockstep {

llvm::ArrayRef<Stage> sharedStages() {
  static constexpr auto kStages = std::to_array<Stage>({
      {"configure", "Apply the recipe's batch axes, and choose training or evaluation", configure},
      {"infer-shapes", "Unify sizes, and turn what stays unknown into checks", inferShapes},
      {"legalize-views", "Decide which views alias, and make writes pure", legalizeViews},
      {"resolve-broadcasts", "Spell out each broadcast with its axes", resolveBroadcasts},
      {"differentiate", "Append the backward pass", differentiate},
      {"add-optimizer", "Append clipping and the update", addOptimizer},
      {"decompose", "Replace composite ops by their parts", decompose},
      {"simplify", "Fold identities, share equal ops and drop dead ones", simplify},
      {"propagate-placements", "Mark each tensor split, replicated or partial",
       propagatePlacements},
      {"insert-collectives", "Turn changes of placement into bucketed collectives",
       insertCollectives},
      {"partition", "Rewrite the program as one rank sees it", partition},
      {"assign-layouts", "Compute each tensor in the order in which its operands lie",
       assignLayouts},
      {"fuse", "Choose what is stored, and group the rest into kernels", fuse},
      {"lower-fusions", "Turn fusions into loop nests with scalar bodies", lowerFusions,
       kernel::registerDialects},
      {"plan-buffers", "Reuse buffers in place, and free each after its last use", planBuffers},
  });
  return kStages;
}

}  // namespace lockstep
