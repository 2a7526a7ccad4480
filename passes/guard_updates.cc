// Makes every update depend on all the checks, on all ranks. A step that fails then changes nothing
// of its own accord, so the host can queue all of it on a GPU and look at the faults afterwards.

#include "ops/collectives.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"
#include "ops/views.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

// Whether any element fails the check.
Tensor fails(Builder& b, mlir::Operation* check) {
  const Tensor x = b(check->getResult(0));
  auto bound = [&](llvm::StringRef name) {
    return sizeLike(x, check->getAttrOfType<SizeAttr>(name).getValue());
  };
  const Tensor below = less(x, bound("lower"));
  return reduce(below | lessEqual(bound("upper"), x), Reduction::Max, allAxes(x));
}

}  // namespace

void updateOnlyIf(Builder& b, UpdateOp update, mlir::Value condition) {
  b.moveBefore(update);
  const Tensor state = b(update.getState());
  const Tensor next = b(update.getValue());
  auto reshape = next.value().getDefiningOp<ReshapeOp>();
  // Each rank chooses for its own run, before that is gathered.
  auto whole = (reshape ? reshape->getOperand(0) : next.value()).getDefiningOp<CollectOp>();
  const Tensor chosen =
      whole ? collect(select(b(condition), b(whole.getOperand()), disperse(state)), state.shape())
            : select(b(condition), next, state);
  update.getValueMutable().assign(chosen.value());
}

void guardUpdates(Pass& pass) {
  if (!pass.recipe.guardsUpdates()) return;
  Builder& b = pass.b;
  simplify(pass);
  llvm::SmallVector<Tensor> failures;
  for (mlir::Operation* op : pass.ops()) {
    if (op->getName().stripDialect() != "check") continue;
    b.moveAfter(op);
    failures.push_back(fails(b, op));
  }
  if (failures.empty()) return;
  Tensor failed = failures.front();
  for (const Tensor& more : llvm::drop_begin(failures)) failed = failed | more;
  const mlir::Value passed = (~failed).value();
  mlir::Operation* known = passed.getDefiningOp();
  for (UpdateOp op : llvm::to_vector(pass.body().getOps<UpdateOp>())) {
    if (op->isBeforeInBlock(known)) op->moveAfter(known);
    updateOnlyIf(b, op, passed);
  }
}

}  // namespace lockstep
