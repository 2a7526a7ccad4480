#include "passes/stages/homes.h"

#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "ops/core/location.h"

namespace lockstep {

using mlir::Operation;
using mlir::Value;

Homes::Homes(Pass& pass) {
  for (Operation* op : pass.ops()) {
    auto state = llvm::dyn_cast<StateOp>(op);
    const int64_t stage = (state ? state.getStage() : sourceOf(op->getLoc()).stage).value_or(0);
    if (stage < 0 || stage >= pass.recipe.mesh.pipeline)
      pass.fail(op, "the mesh has no stage " + llvm::Twine(stage));
  }
  visit(pass.body());
}

Home Homes::of(Value value) const { return carries_.lookup_or(value, of(producerOf(value))); }

// The carries of one loop belong to different stages, each to that of the op which adds to it.
void Homes::visit(mlir::Block& block) {
  for (Operation& op : block) {
    auto loop = llvm::dyn_cast<LoopOp>(op);
    if (!loop) {
      if (!llvm::isa<YieldOp>(op)) ops_[&op] = find(&op);
      continue;
    }
    mlir::Block& body = *loop.getBody();
    visit(body);
    for (auto [argument, next, result] :
         llvm::zip(body.getArguments(), body.back().getOperands(), loop.getResults()))
      carries_[result] = carries_[argument] = of(next);
  }
}

Home Homes::find(Operation* op) const {
  if (auto state = llvm::dyn_cast<StateOp>(op)) return {state.getStage(), !state.getStage()};
  if (llvm::isa<UpdateOp>(op)) return of(op->getOperand(0));
  const auto inputs = inputsOf(op);
  const bool carries = llvm::any_of(inputs, llvm::IsaPred<mlir::BlockArgument>);
  const auto housed =
      llvm::filter_to_vector(inputs, [&](Value x) { return of(x).stage.has_value(); });
  const std::optional<int64_t> marked = sourceOf(op->getLoc()).stage;
  if (housed.empty()) return carries ? Home{marked.value_or(0), false} : Home();

  const auto weight = [&](Value x) {
    return std::pair(typeOf(baseOf(x)).elements().typical(), of(x).stage);
  };
  const std::optional<int64_t> source = of(*std::ranges::max_element(housed, {}, weight)).stage;
  // An op without results, and the term of a running total, stay with what they take.
  if (op->getNumResults() == 0 || carries) return {source, false};
  auto view = llvm::dyn_cast<View>(op);
  const auto isScalar = [](Value x) { return typeOf(x).elements() == 1; };
  const bool trifling = !marked && housed.size() == 1 && isScalar(housed[0]) &&
                        bodiesOf(op).empty() && llvm::all_of(op->getResults(), isScalar);
  if (trifling || (view && !view.dropsElements())) return {source, true};
  return {marked ? marked : source, false};
}

void applyLayouts(Pass& pass) {
  for (StateOp state : pass.body().getOps<StateOp>()) {
    for (const llvm::StringRef name : state.getNames().getAsValueRange<mlir::StringAttr>()) {
      const auto found = pass.recipe.layouts.find(name.str());
      if (found == pass.recipe.layouts.end()) continue;
      const std::optional<int64_t> stage = found->second.stage;
      state.removeStageAttr();
      if (stage) state.setStageAttr(pass.b.getI64IntegerAttr(*stage));
    }
  }
}

}  // namespace lockstep
