#include "compiler/plan/buffer_uses.h"

#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "ops/core/blocks.h"
#include "ops/core/location.h"
#include "passes/analysis/parameters.h"

namespace lockstep {

llvm::DenseMap<mlir::Value, plan::Use> findUses(ProgramOp program) {
  llvm::DenseMap<mlir::Value, plan::Use> uses;
  auto mark = [&](mlir::ValueRange values, plan::Use use) {
    for (const mlir::Value value : values) uses.try_emplace(baseOf(value), use);
  };
  auto allAre = [&](mlir::ValueRange values, plan::Use use) {
    return !values.empty() &&
           llvm::all_of(values, [&](mlir::Value x) { return uses.lookup(baseOf(x)) == use; });
  };
  const std::vector<mlir::Operation*> ops = opsIn(*program.getBody());
  for (mlir::Operation* op : ops) {
    auto state = llvm::dyn_cast<StateOp>(op);
    if (state ? isParameter(state) : allAre(op->getOperands(), plan::Use::Weight))
      mark(op->getResults(), plan::Use::Weight);
  }
  // A gradient is what the optimiser reads, and what is reduced or accumulated into that.
  for (mlir::Operation* op : llvm::reverse(ops)) {
    const bool yields = llvm::isa<YieldOp>(op);
    if (sourceOf(op->getLoc()).module == kOptimizerModule) {
      mark(op->getOperands(), plan::Use::Gradient);
      mark(op->getResults(), plan::Use::Gradient);
    } else if (yields || op->hasTrait<Communicates>() || op->hasTrait<UpdatesOperands>()) {
      for (auto [part, total] :
           llvm::zip(op->getOperands(), (yields ? op->getParentOp() : op)->getResults())) {
        if (allAre(total, plan::Use::Gradient)) mark(part, plan::Use::Gradient);
      }
    }
  }
  return uses;
}

}  // namespace lockstep
