#include "compiler/codegen/cpu/comparisons.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/ImplicitLocOpBuilder.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

namespace lockstep::cpu {
namespace {

namespace arith = mlir::arith;
using mlir::Value;
using mlir::vector::BroadcastOp;

// As a loss does with its label. The index's distance from the first lane is what is compared.
void withLaneNumbers(arith::CmpIOp op, arith::AddIOp lanes, BroadcastOp index) {
  auto first = lanes.getLhs().getDefiningOp<BroadcastOp>();
  mlir::DenseIntElementsAttr numbers;
  if (!first || !mlir::matchPattern(lanes.getRhs(), mlir::m_Constant(&numbers)) ||
      llvm::any_of(numbers, [](const llvm::APInt& x) { return x.uge(INT32_MAX); }))
    return;
  mlir::ImplicitLocOpBuilder b(op.getLoc(), op);
  const Value distance = b.create<arith::SubIOp>(index.getSource(), first.getSource());
  const Value bounded =
      b.create<arith::MinUIOp>(distance, b.create<arith::ConstantIntOp>(INT32_MAX, 64));
  const auto narrow = index.getType().clone(b.getI32Type());
  const Value wanted =
      b.create<BroadcastOp>(narrow, b.create<arith::TruncIOp>(b.getI32Type(), bounded));
  op->setOperands({b.createOrFold<arith::TruncIOp>(narrow, lanes.getRhs()), wanted});
}

// As a pool's gradient does with each window's winner. An index that does not fit equals no lane.
void withWidened(arith::CmpIOp op, Value lanes, Value index) {
  if (!mlir::getElementTypeOrSelf(lanes).isInteger(32)) return;
  mlir::ImplicitLocOpBuilder b(op.getLoc(), op);
  const Value narrow = b.create<arith::TruncIOp>(b.getI32Type(), index);
  const Value fits = b.create<arith::CmpIOp>(
      op.getPredicate(), b.create<arith::ExtSIOp>(index.getType(), narrow), index);
  const Value same = b.create<arith::CmpIOp>(op.getPredicate(), lanes,
                                             b.create<BroadcastOp>(lanes.getType(), narrow));
  op.replaceAllUsesWith(
      b.create<arith::AndIOp>(same, b.create<BroadcastOp>(op.getType(), fits)).getResult());
  op.erase();
}

void narrowOne(arith::CmpIOp op) {
  if (op.getPredicate() != arith::CmpIPredicate::eq) return;
  for (const unsigned side : {0, 1}) {
    auto index = op->getOperand(side).getDefiningOp<BroadcastOp>();
    if (!index || !index.getSourceType().isInteger(64)) continue;
    const Value other = op->getOperand(1 - side);
    if (auto lanes = other.getDefiningOp<arith::AddIOp>()) return withLaneNumbers(op, lanes, index);
    if (auto widened = other.getDefiningOp<arith::ExtSIOp>())
      return withWidened(op, widened.getIn(), index.getSource());
  }
}

}  // namespace

void narrowComparisons(mlir::Operation* kernel) { kernel->walk(narrowOne); }

}  // namespace lockstep::cpu
