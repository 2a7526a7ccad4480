// Shapes library calls as the libraries like them. A product takes over the bias that is added to
// it, and a ReLU after that. For a GPU, a product's rows are padded to suit the tensor cores, a
// filter lies channels-last, as the images do, and 16-bit integers, which NCCL lacks, are reduced
// as 32-bit ones.

#include "ops/collectives.h"
#include "ops/contraction_ops.h"
#include "ops/core/addressing.h"
#include "ops/matching.h"
#include "ops/padding.h"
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
  return use && isOneOf(use->getOwner(), {name});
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

// The fast kernels need rows of whole 16 bytes, and like whole cache lines. Short ones are not
// worth a copy.
Size alignedLength(const Size& length) {
  constexpr int64_t kShort = 128;
  constexpr int64_t kLong = 2048;
  const int64_t known = length.constant().value_or(0);
  if (known < kShort || known % 8 == 0) return length;
  const int64_t unit = known < kLong ? 8 : 64;
  return ceilDiv(length, unit) * unit;
}

// The zeros go under a transpose, so that a matrix and its transpose share one padded copy.
Tensor padMatrix(const Tensor& x, const Size& rows, const Size& columns) {
  if (auto turned = x.value().getDefiningOp<TransposeOp>())
    return swapAxes(padMatrix(x.builder()(turned.getOperand()), columns, rows), 0, 1);
  return pad(pad(x, 0, 0, rows), 1, 0, columns);
}

void alignRows(Builder& b, MatMulOp op) {
  if (op.getType().rank() != 2) return;
  const Tensor lhs = b(op.getLhs());
  const Tensor rhs = b(op.getRhs());
  auto isTurned = [](const Tensor& x) { return x.value().getDefiningOp<TransposeOp>() != nullptr; };
  // Only an axis that runs along memory in one of the three matrices matters.
  const Size m = isTurned(lhs) ? alignedLength(lhs.dim(0)) : lhs.dim(0);
  const Size k = !isTurned(lhs) || isTurned(rhs) ? alignedLength(lhs.dim(1)) : lhs.dim(1);
  const Size n = alignedLength(rhs.dim(1));
  if (m == lhs.dim(0) && k == lhs.dim(1) && n == rhs.dim(1)) return;
  b.moveBefore(op);
  llvm::SmallVector<Tensor> operands = {padMatrix(lhs, m, k), padMatrix(rhs, k, n)};
  if (op.getBias()) operands.push_back(pad(b(op.getBias()), 0, 0, n));
  const Tensor wide = b.apply<MatMulOp>(operands, {{"relu", b.flag(op.getRelu())}});
  op.replaceAllUsesWith(slice(slice(wide, 0, 0, lhs.dim(0)), 1, 0, rhs.dim(1)).value());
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
  if (pass.recipe.isCuda() && (pass.recipe.precision != "f32" || pass.recipe.tf32)) {
    for (MatMulOp op : llvm::to_vector(pass.body().getOps<MatMulOp>())) alignRows(pass.b, op);
  }
  simplify(pass);
}

}  // namespace lockstep
