#include "ops/fusion.h"

#define GET_OP_CLASSES
#include "ops/fusion.cc.inc"

namespace lockstep {

void addFusionOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/fusion.cc.inc"
      >();
}

mlir::LogicalResult FusionOp::verifyRegions() {
  if (!llvm::equal(getBody()->getArgumentTypes(), getInputs().getTypes())) {
    return emitOpError("needs an argument for each operand, of its type");
  }
  auto yield = llvm::dyn_cast<YieldOp>(getBody()->back());
  if (!yield || yield.getValues().empty() ||
      !llvm::equal(yield.getValues().getTypes(), getResultTypes())) {
    return emitOpError("must yield its results");
  }
  if (const std::optional<Shape> space = getSpace()) {
    return space->size() == 3 ? mlir::success() : emitOpError("needs a space of three sizes");
  }
  if (getNumResults() == 1 && yield.getValues()[0].getDefiningOp<Sequential>()) {
    return mlir::success();
  }
  return emitOpError("needs a space, or one sequential op");
}

mlir::LogicalResult LaunchOp::verify() {
  const llvm::ArrayRef<int64_t> pairs = getOverwrites();
  if (pairs.size() % 2 != 0 || (getUpdates() && pairs.empty())) {
    return emitOpError("needs pairs in `overwrites`");
  }
  for (auto [place, index] : llvm::enumerate(pairs)) {
    if (index < 0 || index >= (place % 2 == 0 ? getNumResults() : getNumOperands())) {
      return emitOpError("has no such result or operand to overwrite");
    }
  }
  return mlir::success();
}

}  // namespace lockstep
