#include "compiler/modes.h"

#include "mlir/IR/Diagnostics.h"
#include "ops/core/shape_inference.h"
#include "ops/program.h"

namespace lockstep {
namespace {

llvm::StringRef nameOf(Use use) { return use == Use::Training ? "training" : "evaluation"; }

// The attribute is a location whose name is the message.
llvm::StringRef refusalKey(Use use) {
  return use == Use::Training ? "ls.cannot_train" : "ls.cannot_evaluate";
}

ProgramOp programOf(mlir::ModuleOp module) {
  auto programs = module.getOps<ProgramOp>();
  expect(llvm::hasSingleElement(programs), "expected exactly one ls.program in each module");
  return *programs.begin();
}

}  // namespace

void addEvaluationGraph(mlir::ModuleOp module, mlir::OwningOpRef<mlir::ModuleOp> evaluation) {
  evaluation->setName(nameOf(Use::Evaluation));
  module.push_back(evaluation.release());
}

void refuseFor(mlir::ModuleOp module, Use use, mlir::Location location, const llvm::Twine& why) {
  module->setAttr(refusalKey(use),
                  mlir::NameLoc::get(mlir::StringAttr::get(module.getContext(), why), location));
}

mlir::LogicalResult checkUse(mlir::ModuleOp module, Use use) {
  const auto refusal = module->getAttrOfType<mlir::NameLoc>(refusalKey(use));
  if (!refusal) return mlir::success();
  return mlir::emitError(refusal.getChildLoc(), refusal.getName().getValue());
}

void selectGraph(mlir::ModuleOp module, Use use) {
  auto nested = module.lookupSymbol<mlir::ModuleOp>(nameOf(use));
  if (!nested) return;
  // The bodies change places, since the recipe stays with the outer program.
  mlir::Region& outer = programOf(module).getRegion();
  mlir::Region& inner = programOf(nested).getRegion();
  mlir::Region held;
  held.takeBody(outer);
  outer.takeBody(inner);
  inner.takeBody(held);
  nested.setName(nameOf(use == Use::Training ? Use::Evaluation : Use::Training));
}

void dropOtherUses(mlir::ModuleOp module) {
  for (const Use use : {Use::Training, Use::Evaluation}) {
    module->removeAttr(refusalKey(use));
    if (auto nested = module.lookupSymbol<mlir::ModuleOp>(nameOf(use))) nested.erase();
  }
}

}  // namespace lockstep
