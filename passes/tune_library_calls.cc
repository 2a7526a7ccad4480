// Shapes library calls as the libraries like them. A product takes over the bias that is added to
// it, and a ReLU after that. For a GPU, a filter lies channels-last, as the images do, and 16-bit
// integers, which NCCL lacks, are reduced as 32-bit ones.

#include "ops/collectives.h"
#include "ops/contraction_ops.h"
#include "ops/core/addressing.h"
#include "ops/pointwise.h"
#include "ops/view_ops.h"
#include "ops/views.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// The one op that uses `value`, looking through reshapes, and the operand by which it does.
mlir::OpOperand* onlyUse(Value value) {
  if (!value.hasOneUse()) return nullptr;
  mlir::OpOperand& use = *value.use_begin();
  return llvm::isa<ReshapeOp>(use.getOwner()) ? onlyUse(use.getOwner()->getResult(0)) : &use;
}

bool isNamed(mlir::OpOperand* use, llvm::StringRef name) {
  return use && use->getOwner()->getName().stripDialect() == name;
}

void absorbEpilogue(Builder& b, MatMulOp op) {
  mlir::OpOperand* use = onlyUse(op);
  if (op.getType().rank() != 2 || op.getLhs().getType().dim(1).constant().value_or(0) < 1 ||
      !isNamed(use, "add"))
    return;
  Operation* last = use->getOwner();
  auto spread = last->getOperand(1 - use->getOperandNumber()).getDefiningOp<BroadcastOp>();
  if (!spread || spread.getOperand().getType().getShape() != op.getType().getShape().take_back() ||
      llvm::is_contained(spread.getAxes(), spread.getType().rank() - 1)) {
    return;
  }
  // The product moves to the sum's place, where the bias is known.
  b.setInsertionPoint(last);
  b.setLocation(op.getLoc());
  use = onlyUse(last->getResult(0));
  const bool relu = isNamed(use, "relu");
  if (relu) last = use->getOwner();
  const Tensor product = b.apply<MatMulOp>({b(op.getLhs()), b(op.getRhs()), b(spread.getOperand())},
                                           {{"relu", b.flag(relu)}});
  last->getResult(0).replaceAllUsesWith(
      reshape(product, typeOf(last->getResult(0)).getShape()).value());
}

void putChannelsLast(Builder& b, ConvolutionOp op) {
  Value filter = op.tensors()[1];
  op.setChannelsLast(true);
  if (filter != op.getResult()) {
    b.moveBefore(op);
    op->replaceUsesOfWith(filter, moveAxis(b(filter), 1, -1).value());
    return;
  }
  Shape shape(op.getType().getShape());
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  filter.setType(op.getType().with(shape));
  b.moveAfter(op);
  const Value back = moveAxis(b(filter), -1, 1).value();
  filter.replaceAllUsesExcept(back, back.getDefiningOp());
}

void widenShorts(Builder& b, AllReduceOp op) {
  for (auto [part, total] : llvm::zip(op->getOpOperands(), op->getResults())) {
    if (!typeOf(total).getElement().isInteger(16)) continue;
    b.moveBefore(op);
    part.set(cast(b(part.get()), b.getI32Type()).value());
    total.setType(part.get().getType());
    b.moveAfter(op);
    const Value back = cast(b(total), b.getI16Type()).value();
    total.replaceAllUsesExcept(back, back.getDefiningOp());
  }
}

}  // namespace

void tuneLibraryCalls(Pass& pass) {
  for (Operation* op : pass.ops()) {
    if (auto product = llvm::dyn_cast<MatMulOp>(op)) absorbEpilogue(pass.b, product);
    if (!pass.recipe.isCuda()) continue;
    if (auto convolution = llvm::dyn_cast<ConvolutionOp>(op)) putChannelsLast(pass.b, convolution);
    if (auto bucket = llvm::dyn_cast<AllReduceOp>(op)) widenShorts(pass.b, bucket);
  }
  simplify(pass);
}

}  // namespace lockstep
