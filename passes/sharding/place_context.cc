// Places the program along the context axis. The inputs that the recipe names are split along their
// rows' length, and the rest follows as it does from the batch: weights are replicated, their
// gradients are partial, and attention gathers its keys and values.
//
// If attention is causal the split is folded, so that every rank has early and late queries.
// Otherwise each rank has one run of places, and convolutions and shifts exchange only their edges.

#include "ops/collectives.h"
#include "passes/passes.h"
#include "passes/sharding/propagation.h"

namespace lockstep {

void placeContext(Pass& pass) {
  const bool folded = llvm::any_of(pass.ops(), [](mlir::Operation* op) {
    const std::optional<ShardingRule> rule = shardingRuleOf(op, MeshAxis::Context);
    return rule && rule->causal;
  });
  for (const auto& [name, axis] : pass.recipe.contextAxes) {
    InputOp input = pass.findInput("context-axis", name, axis);
    if (input.getBatchAxis() == axis) {
      pass.fail(input,
                "context-axis names axis " + llvm::Twine(axis) + " of '" + name +
                    "', which holds its rows",
                "the data axis divides those; name the axis along each row");
    }
    Placement split = Placement::divided(MeshAxis::Context, axis, input.getType().dim(axis));
    if (split.rows.constant().value_or(2) < 2) continue;
    split.folded = folded;
    pass.b.moveAfter(input);
    const mlir::Value part =
        pass.b.apply<ReshardOp>({pass.b(input)}, {}, input.getType().with(split)).value();
    input.getResult().replaceAllUsesExcept(part, part.getDefiningOp());
  }
  propagateAlong(pass, MeshAxis::Context);
}

}  // namespace lockstep
