// Applies what the recipe says about the program itself: the inputs' batch and ragged axes, and
// whether it trains. A training step keeps only its scalar outputs, unless it asks for more.
// Parameters are frozen here, and each Configurable op applies what the recipe says about it.

#include "ops/views.h"
#include "passes/analysis/parameters.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace lockstep {
namespace {

void setAxes(Pass& pass) {
  for (const auto& [name, axis] : pass.recipe.batchAxes) {
    InputOp input = pass.findInput("batch-axis", name, axis);
    input.removeBatchAxisAttr();
    if (axis) input.setBatchAxisAttr(pass.b.getI64IntegerAttr(*axis));
  }
  for (const auto& [name, axis] : pass.recipe.ragged) {
    InputOp input = pass.findInput("ragged", name, axis);
    if (input.getType().dim(axis).isConstant()) {
      pass.fail(input,
                "axis " + llvm::Twine(axis) + " of '" + name +
                    "' cannot be ragged: its size was fixed at export",
                "mark it torch.export.Dim.DYNAMIC in dynamic_shapes");
    }
    Axes axes(input.getRagged().value_or(llvm::ArrayRef<int64_t>()));
    axes.push_back(axis);
    input.setRagged(axes);
  }
}

void applyGroups(Pass& pass) {
  for (const Recipe::Group& group : pass.recipe.groups) {
    bool used = false;
    for (StateOp state : pass.body().getOps<StateOp>()) {
      if (!isInGroup(state, group)) continue;
      used = true;
      if (group.frozen) state.setTrainable(!*group.frozen && isFloat(state.getType().getElement()));
    }
    if (used) continue;
    auto states = llvm::make_filter_range(pass.body().getOps<StateOp>(), isParameter);
    pass.fail(pass.program, "the group '" + group.match + "' matches no parameter",
              states.empty()
                  ? ""
                  : "their names are such as '" + (*states.begin()).firstName().str() + "'");
  }
}

void keepScalarOutputs(Pass& pass) {
  const auto outputs = llvm::to_vector(pass.body().getOps<OutputOp>());
  constexpr llvm::StringLiteral kRemedy =
      "forward must return the scalar loss first; to run a model without one, compile with --eval";
  if (outputs.empty()) pass.fail(pass.program, "the model has no output to train on", kRemedy);
  const TensorType loss = typeOf(outputs.front()->getOperand(0));
  if (loss.rank() != 0 || !isFloat(loss.getElement())) {
    pass.fail(outputs.front()->getOperand(0).getDefiningOp(),
              "the first output is " + nameOf(loss.getElement()) + str(loss.getShape()) +
                  ", not a scalar loss",
              kRemedy);
  }
  for (OutputOp output : outputs) {
    if (output.getValue().getType().rank() != 0 && !output.getKept()) output.erase();
  }
}

// An archive's optimiser, and its states, stay only if the recipe uses it.
void chooseUpdate(Pass& pass) {
  auto update =
      pass.program->getParentOfType<mlir::ModuleOp>().lookupSymbol<mlir::ModuleOp>(kUpdateModule);
  if (pass.recipe.usesTracedUpdate()) {
    if (update) return;
    pass.fail(pass.program, "the optimizer is 'traced', but the model holds none",
              "give one to lockstep.export, or choose sgd, adam or adamw");
  }
  if (!update) return;
  update.erase();
  for (StateOp state : llvm::make_early_inc_range(pass.body().getOps<StateOp>())) {
    if (state->use_empty() &&
        (state.getKind() == "optimizer" || state.getKind() == "hyperparameter"))
      state.erase();
  }
}

}  // namespace

void configure(Pass& pass) {
  pass.refuseLoops("configure");
  setAxes(pass);
  applyGroups(pass);
  chooseUpdate(pass);
  rewriteEach(pass, &Configurable::configure, Builder::Broadcasts::Implicit);
  if (!pass.recipe.eval) keepScalarOutputs(pass);
  for (auto require : opsIn<RequireOp>(pass.body())) {
    if (pass.recipe.eval && require.getTraining()) require.erase();
  }
  for (auto choice : opsIn<IfTrainingOp>(pass.body())) {
    // A copy, because later writes to the result must not reach the operand.
    pass.b.moveBefore(choice);
    choice.replaceAllUsesWith(
        copy(pass.b(pass.recipe.eval ? choice.getEvaluation() : choice.getTraining())).value());
    choice.erase();
  }
  removeDeadOps(pass.body());
}

}  // namespace lockstep
