// Chooses the order in which each tensor's axes lie in memory, and makes it part of the graph.
//
// Every stored tensor is row-major, so a layout is a pair of transposes around the op that computes
// it; neighbouring pairs cancel. An elementwise op follows its operands, and a product the rows of
// its own. Convolutions and pools are channels-last by definition, so that layout spreads from them
// to everything in between.
//
// A reduction becomes one over the middle axis of [a, r, b], in its operand's memory order. A long
// one is done in blocks and then over the blocks, which gives threads work to share, keeps the
// rounding error small, and makes the result independent of the number of threads.

#include "mlir/IR/IRMapping.h"
#include "ops/contraction_ops.h"
#include "ops/core/addressing.h"
#include "ops/reduction_ops.h"
#include "ops/reductions.h"
#include "ops/repetition.h"
#include "ops/views.h"
#include "passes/crossed_rows.h"
#include "passes/passes.h"
#include "passes/storage.h"

namespace lockstep {
namespace {

// Elements of a row, and rows of a column, in one block.
constexpr int64_t kRowBlock = 4096;
constexpr int64_t kColumnBlock = 32;
// On a GPU several threads share a column.
constexpr int64_t kGpuColumnBlock = 256;

// The order of the operand that says most about it. A transposed one wins a tie, since row-major is
// also what a tensor gets when nothing decided.
Axes preferredOrder(mlir::Operation* op) {
  Axes best = ShardingRule::sequence(typeOf(op->getResult(0)).rank());
  if (llvm::any_of(op->getUsers(), llvm::IsaPred<UpdateOp, CarryOp>)) return best;
  int fewestStill = std::numeric_limits<int>::max();
  for (mlir::Value operand : op->getOperands()) {
    mlir::Operation* base = baseOf(operand).getDefiningOp();
    if (llvm::isa<Elemental>(base) && base->getNumOperands() == 0) continue;
    int still = 0;
    const Axes order = memoryOrder(operand, &still);
    if (still < fewestStill || (still == fewestStill && llvm::is_sorted(best))) {
      best = order;
      fewestStill = still;
    }
  }
  return best;
}

Tensor computeInOrder(Builder& b, mlir::Operation* op, llvm::ArrayRef<int64_t> order) {
  const Axes back = inverse(order);
  mlir::IRMapping operands;
  for (mlir::Value x : op->getOperands()) operands.map(x, transpose(b(x), order).value());
  mlir::Operation* moved = b.clone(*op, operands);
  if (auto axis = op->getAttrOfType<mlir::IntegerAttr>("axis");
      axis && !op->hasTrait<Pointwise>()) {
    moved->setAttr("axis", b.getI64IntegerAttr(back[axis.getInt()]));
  }
  const TensorType type = typeOf(op->getResult(0));
  moved->getResult(0).setType(
      type.with(llvm::map_to_vector<4>(order, [&](int64_t axis) { return type.dim(axis); })));
  return transpose(b(moved->getResult(0)), back);
}

std::optional<int64_t> blockFor(const Size& a, const Size& r, const Size& b, int64_t columnBlock) {
  const int64_t length = r.constant().value_or(INT64_MAX);
  if (b != 1) return length > 4 * columnBlock ? std::optional(columnBlock) : std::nullopt;
  const bool fewRows = a.constant().value_or(INT64_MAX) < 16;
  return fewRows && length > 4 * kRowBlock ? std::optional(kRowBlock) : std::nullopt;
}

Tensor reduceMiddle(const Tensor& x, llvm::ArrayRef<int64_t> axes, ReduceOp op,
                    int64_t columnBlock) {
  Builder& b = x.builder();
  Axes before;
  Axes reduced;
  Axes after;
  for (int64_t axis : memoryOrder(x.value())) {
    if (llvm::is_contained(axes, axis)) {
      reduced.push_back(axis);
      if (x.dim(axis) != 1) before.append(std::exchange(after, {}));
    } else {
      after.push_back(axis);
    }
  }
  const Shape space = {extentOf(x, before), extentOf(x, reduced), extentOf(x, after)};
  Tensor result =
      reshape(transpose(x, llvm::to_vector(llvm::concat<int64_t>(before, reduced, after))), space);
  if (const std::optional<int64_t> block = blockFor(space[0], space[1], space[2], columnBlock)) {
    result = b.apply<ReduceOp>(
        {result},
        {{"axes", llvm::ArrayRef<int64_t>(1)}, {"kind", op.getKind()}, {"block", *block}});
  }
  result = reduce(result, op.reduction(), 1);

  Shape shape;
  Axes order;
  for (int64_t axis : llvm::concat<int64_t>(before, after)) {
    shape.push_back(x.dim(axis));
    order.push_back(axis - llvm::count_if(reduced, [&](int64_t gone) { return gone < axis; }));
  }
  return transpose(reshape(result, shape), inverse(order));
}

// A few neighbours at many places, as in group norm, are too short a run to read at speed. Such a
// reduction goes over the places first.
Tensor reduceInOrder(const Tensor& x, ReduceOp op, int64_t columnBlock) {
  Axes order = memoryOrder(x.value());
  llvm::erase_if(order, [&](int64_t axis) { return x.dim(axis) == 1; });
  Axes places(op.getAxes());
  if (order.size() < 3 || !llvm::is_contained(places, order.back()) ||
      llvm::is_contained(places, order[order.size() - 2]) ||
      x.dim(order.back()).constant().value_or(kShortRun) >= kShortRun)
    return reduceMiddle(x, places, op, columnBlock);
  llvm::erase(places, order.back());
  if (const std::optional<int64_t> count = extentOf(x, places).constant();
      count && *count < kShortRun)
    return reduceMiddle(x, op.getAxes(), op, columnBlock);
  const int64_t left =
      order.back() - llvm::count_if(places, [&](int64_t gone) { return gone < order.back(); });
  return reduceMiddle(reduceMiddle(x, places, op, columnBlock), left, op, columnBlock);
}

}  // namespace

void assignLayouts(Pass& pass) {
  for (mlir::Operation* op : pass.ops()) {
    pass.b.moveBefore(op);
    Tensor replacement;
    if (auto reduction = llvm::dyn_cast<ReduceOp>(op); reduction && !reduction.getBlock()) {
      replacement = reduceInOrder(uncrossedFor(pass.b(reduction.getOperand()), reduction.getAxes()),
                                  reduction, pass.recipe.isCuda() ? kGpuColumnBlock : kColumnBlock);
    } else if (llvm::isa<MatMulOp>(op)) {
      replacement = multiplyUncrossed(pass.b, op);
    } else if (op->hasTrait<AxisWise>() && llvm::isa<Elemental>(op)) {
      const Axes order = preferredOrder(op);
      if (!llvm::is_sorted(order)) replacement = computeInOrder(pass.b, op, order);
    }
    if (!replacement) continue;
    op->getResult(0).replaceAllUsesWith(replacement.value());
    op->erase();
  }
  simplify(pass);
}

}  // namespace lockstep
