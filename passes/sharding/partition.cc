// Rewrites the program as one rank sees it. A split axis gets the extent of that rank's part, in
// terms of the symbols `batch.local` and `batch.first`, so the one program serves any number of
// ranks and any split. Placements disappear, and a shard becomes a slice.

#include "passes/passes.h"

namespace lockstep {

void partition(Pass& pass) {
  llvm::DenseMap<mlir::Value, TensorType> placed;
  auto localize = [&](mlir::Value value) {
    const TensorType type = placed[value] = typeOf(value);
    value.setType(type.with(type.getPlacement().localShape(type.getShape())));
  };
  auto wholeShape = [&](mlir::Value value) {
    return ShapeAttr::get(pass.b.getContext(), Shape(placed.at(value).getShape()));
  };
  const std::vector<mlir::Operation*> ops = pass.ops();
  for (mlir::Operation* op : ops) {
    llvm::for_each(op->getResults(), localize);
    for (mlir::Block* body : bodiesOf(op)) llvm::for_each(body->getArguments(), localize);
    if (auto input = llvm::dyn_cast<InputOp>(op)) input.setWholeAttr(wholeShape(input));
    if (auto output = llvm::dyn_cast<OutputOp>(op))
      output.setWholeAttr(wholeShape(output.getValue()));
  }

  // Backwards, so that an op's operands are still the values whose placements were noted.
  for (mlir::Operation* op : llvm::reverse(ops)) {
    pass.b.moveBefore(op);
    if (auto composite = llvm::dyn_cast<Composite>(op)) {
      replace(op, composite.decompose(pass.b));
    } else if (auto rule = llvm::dyn_cast<Partitionable>(op)) {
      replace(op, rule.partition(pass.b, [&](mlir::Value x) { return placed.at(x); }));
    }
  }
  simplify(pass);
}

}  // namespace lockstep
