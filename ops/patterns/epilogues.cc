// Lets a product in half precision do the work of a kernel that would only read its result or its
// operand again: GELU, GELU's slope, adding to a residual stream, or a bias's gradient.
//
// Under autocast those are float32 ops between casts, which is what is looked for here.

#include "ops/contraction_ops.h"
#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "ops/patterns/uses.h"
#include "ops/pointwise.h"
#include "ops/pointwise_ops.h"
#include "ops/reduction_ops.h"
#include "ops/views.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// What the library wants of the rows that GELU reads or writes.
constexpr int64_t kAlignment = 8;

FusedMatMulOp withEpilogue(Builder& b, MatMulOp op, llvm::StringRef epilogue,
                           llvm::ArrayRef<Tensor> more, int results, bool wide = false) {
  llvm::SmallVector<Value> operands;
  for (const Value x : {Value(op.getLhs()), Value(op.getRhs())})
    operands.push_back(viewedLike(b, x, baseOf(x)));
  for (const Tensor& x : more) operands.push_back(x.value());
  b.setLocation(op.getLoc());
  return b.make<FusedMatMulOp>(operands, {{"epilogue", epilogue}, {"wide", b.flag(wide)}},
                               llvm::SmallVector<mlir::Type>(results, op.getType()));
}

void replaceUses(Value old, const Tensor& same) {
  old.replaceAllUsesWith(
      cast(reshape(same, typeOf(old).getShape()), typeOf(old).getElement()).value());
}

// The ops that read `value`, itself or reshaped and widened to float32.
llvm::SmallVector<Operation*> readersOf(Value value) {
  llvm::SmallVector<Operation*> readers;
  for (Operation* user : value.getUsers()) {
    if (llvm::isa<ReshapeOp>(user) ||
        (llvm::isa<CastOp>(user) && typeOf(user->getResult(0)).getElement().isF32())) {
      readers.append(readersOf(user->getResult(0)));
    } else if (user->getBlock() == value.getParentBlock()) {
      readers.push_back(user);
    }
  }
  return readers;
}

// The tensor of type `half` that float32 `value` has been widened from, or null.
Value beforeWidening(Value value, mlir::Type half) {
  Operation* op = value.getDefiningOp();
  if (llvm::isa_and_present<ReshapeOp>(op)) return beforeWidening(op->getOperand(0), half);
  const bool widens =
      llvm::isa_and_present<CastOp>(op) && typeOf(op->getOperand(0)).getElement() == half;
  return widens ? op->getOperand(0) : Value();
}

// The cast to `half` that is all that `value` is for, or null.
Value roundedTo(Value value, mlir::Type half) {
  const Value rounded = onlyResultOf<CastOp>(value);
  return rounded && typeOf(rounded).getElement() == half ? rounded : Value();
}

bool absorbGelu(Builder& b, MatMulOp op) {
  for (Operation* reader : readersOf(op)) {
    if (!op.getBias() || !llvm::isa<GeluOp>(reader)) continue;
    const Value rounded = roundedTo(reader->getResult(0), op.getType().getElement());
    if (!rounded) continue;
    FusedMatMulOp fused = withEpilogue(b, op, "gelu", b(op.getBias()), 2);
    replaceUses(rounded, b(fused.getResult(0)));
    op.replaceAllUsesWith(fused.getResult(1));
    return true;
  }
  return false;
}

bool absorbGeluGradient(Builder& b, MatMulOp op) {
  const mlir::Type half = op.getType().getElement();
  const Value widened = onlyResultOf<CastOp>(op);
  mlir::OpOperand* use = widened && !op.getBias() ? onlyUseBy<GeluGradientOp>(widened) : nullptr;
  if (!use || use->getOperandNumber() != 0) return false;
  Operation* gradient = use->getOwner();
  const Value x = beforeWidening(gradient->getOperand(1), half);
  const Value rounded = roundedTo(gradient->getResult(0), half);
  if (!x || !rounded || !isDense(x)) return false;
  b.moveBefore(gradient);
  const Tensor matrix = reshape(b(x), op.getType().getShape());
  replaceUses(rounded, b(withEpilogue(b, op, "gelu_gradient", matrix, 1).getResult(0)));
  return true;
}

// Only where both the addend and the sum are in memory anyway. Otherwise the kernel that reads the
// sum can do the adding, from the product's smaller result.
bool absorbAddend(Builder& b, MatMulOp op) {
  const Value widened = onlyResultOf<CastOp>(op);
  mlir::OpOperand* use = widened ? onlyUseBy<AddOp>(widened) : nullptr;
  if (!use || !typeOf(widened).getElement().isF32()) return false;
  const Value sum = use->getOwner()->getResult(0);
  const Value addend = use->getOwner()->getOperand(1 - use->getOperandNumber());
  const bool accumulates = llvm::isa<mlir::BlockArgument>(addend) && onlyUseBy<YieldOp>(sum);
  if (!accumulates && (addend.hasOneUse() || sum.hasOneUse() || !isDense(addend) ||
                       beforeWidening(addend, op.getType().getElement())))
    return false;
  b.moveBefore(use->getOwner());
  llvm::SmallVector<Tensor> more = {reshape(b(addend), op.getType().getShape())};
  if (op.getBias()) {
    auto rounding = op.getBias().getDefiningOp<CastOp>();
    more.push_back(cast(b(rounding ? rounding.getOperand() : op.getBias()), b.getF32Type()));
  }
  replaceUses(sum, b(withEpilogue(b, op, "add", more, 1, /*wide=*/true).getResult(0)));
  return true;
}

// The float32 form of the result, if that is all that it is for and must be in memory, as a
// gradient that is reduced must. In float16 the rounding is what tells the loss scale of an
// overflow.
Value storedWide(MatMulOp op) {
  const Value widened = op.getType().getElement().isBF16() ? onlyResultOf<CastOp>(op) : Value();
  if (!widened || !typeOf(widened).getElement().isF32()) return {};
  const auto readers = readersOf(widened);
  const bool stored = llvm::any_of(readers, [](Operation* reader) {
    return reader->hasTrait<Communicates>() || llvm::isa<LoopOp>(reader);
  });
  return stored ? widened : Value();
}

// A weight's gradient is a product along the rows of the very tensor whose sum is the bias's.
// The sum has the result's type, which must therefore be float32.
bool absorbSums(Builder& b, MatMulOp op, Value wide) {
  for (const int side : {0, 1}) {
    const Value matrix = op->getOperand(side);
    const Size columns = typeOf(matrix).dim(side);
    const std::optional<Strided> strided = stridesOf(matrix);
    // A product with no result is skipped, as it is on a rank whose share is empty.
    if (!op.getType().dim(1 - side).isConstant()) continue;
    if (!strided || strided->offset != 0 || strided->strides[side] != 1 ||
        strided->strides[1 - side] != columns ||
        typeOf(matrix).elements() != typeOf(baseOf(matrix)).elements())
      continue;
    for (Operation* reader : readersOf(baseOf(matrix))) {
      auto sum = llvm::dyn_cast<ReduceOp>(reader);
      if (!sum || sum->use_empty() || sum->getBlock() != op->getBlock() || sum.getBlock() ||
          sum.reduction() != Reduction::Sum ||
          sum.getType().getShape() != llvm::ArrayRef(columns) ||
          llvm::is_contained(sum.getAxes(), sum.getOperand().getType().rank() - 1))
        continue;
      // It stands at the first op that needs either result.
      Operation* place = op;
      for (Operation* user : sum->getUsers()) {
        user = op->getBlock()->findAncestorOpInBlock(*user);
        if (user->isBeforeInBlock(place)) place = user;
      }
      Operation* other = baseOf(op->getOperand(1 - side)).getDefiningOp();
      if (other && other->getBlock() == op->getBlock() && !other->isBeforeInBlock(place)) continue;
      b.moveBefore(place);
      FusedMatMulOp fused =
          withEpilogue(b, op, side == 0 ? "sums_of_lhs" : "sums_of_rhs", {}, 2, /*wide=*/true);
      replaceUses(sum, b(fused.getResult(1)));
      replaceUses(wide, b(fused.getResult(0)));
      return true;
    }
  }
  return false;
}

// The gradient of a residual stream is a float32 sum that goes on after a product has read it in
// bfloat16. Beside that copy, only its other 16 bits need be stored.
void shareUpperHalf(Builder& b, MatMulOp op) {
  auto rounded = baseOf(op.getLhs()).getDefiningOp<CastOp>();
  if (!rounded || !rounded.getType().getElement().isBF16()) return;
  const Value exact = rounded.getOperand();
  Operation* maker = exact.getDefiningOp();
  if (!maker || !maker->hasTrait<Pointwise>() || !typeOf(exact).getElement().isF32() ||
      exact.getNumUses() != 2)
    return;
  for (mlir::OpOperand& use : exact.getUses()) {
    auto sum = llvm::dyn_cast<AddOp>(use.getOwner());
    if (!sum || sum->getBlock() != op->getBlock() || sum->isBeforeInBlock(op) ||
        beforeWidening(sum->getOperand(1 - use.getOperandNumber()), rounded.getType().getElement()))
      continue;
    const mlir::OpBuilder::InsertionGuard guard(b);
    b.moveAfter(rounded);
    const Tensor upper = cast(b(rounded), b.getF32Type());
    const Tensor steps =
        b.apply<StepsBetweenOp>({b(exact), upper}, {}, upper.type().with(b.getI16Type()));
    b.moveBefore(sum);
    return use.set(b.apply<AddStepsOp>({upper, cast(steps, b.getF32Type())}).value());
  }
}

}  // namespace

void MatMulOp::absorb(Builder& b, const RewriteOptions& options) {
  if (!options.target.productEpilogues || !isHalf(getType().getElement()) ||
      getType().rank() != 2 || getRelu() || !getType().dim(1).isFixed() ||
      !exactDiv(getType().dim(1), kAlignment))
    return;
  shareUpperHalf(b, *this);
  if (absorbGelu(b, *this) || absorbGeluGradient(b, *this) || absorbAddend(b, *this)) return;
  if (getBias()) return;
  if (const Value wide = storedWide(*this); wide && !absorbSums(b, *this, wide))
    replaceUses(wide, b(withEpilogue(b, *this, "none", {}, 1, /*wide=*/true).getResult(0)));
}

}  // namespace lockstep
