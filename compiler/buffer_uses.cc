#include "compiler/buffer_uses.h"

#include "ops/collectives.h"
#include "ops/core/addressing.h"
#include "ops/core/location.h"
#include "ops/repetition.h"
#include "passes/passes.h"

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
  for (mlir::Operation& op : *program.getBody()) {
    auto state = llvm::dyn_cast<StateOp>(op);
    if (state ? isParameter(state) : allAre(op.getOperands(), plan::Use::Weight))
      mark(op.getResults(), plan::Use::Weight);
  }
  // A gradient is what the optimiser reads, and what is reduced or accumulated into that.
  for (mlir::Operation& op : llvm::reverse(*program.getBody())) {
    if (sourceOf(op.getLoc()).module == kOptimizerModule) {
      mark(op.getOperands(), plan::Use::Gradient);
      mark(op.getResults(), plan::Use::Gradient);
    } else if (llvm::isa<AllReduceOp>(op)) {
      for (auto [part, total] : llvm::zip(op.getOperands(), op.getResults())) {
        if (allAre(total, plan::Use::Gradient)) mark(part, plan::Use::Gradient);
      }
    } else if (llvm::isa<ReduceScatterOp, CarryOp>(op) &&
               allAre(op.getResults(), plan::Use::Gradient)) {
      mark(op.getOperands(), plan::Use::Gradient);
    }
  }
  return uses;
}

}  // namespace lockstep
