// Chooses the order in which each tensor's axes lie in memory, and makes it part of the graph.
//
// Every stored tensor is row-major, so a layout is a pair of transposes around the op that computes
// it; neighbouring pairs cancel. An elementwise op follows its operands, and a product the rows of
// its own. Convolutions and pools are channels-last by definition, so that layout spreads from them
// to everything in between.
//
// A reduction becomes one over the middle axis of [a, r, b], in its operand's memory order. A long
// one is done in blocks and then over the blocks, which gives threads work to share, keeps the
// rounding error small, and makes the result independent of the number of threads. Where the
// target can, sums of columns get short blocks if they can share a kernel with reductions of the
// same rows, as in layer norm's gradient.

#include "llvm/ADT/SetOperations.h"
#include "mlir/IR/IRMapping.h"
#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "ops/patterns/crossed_rows.h"
#include "ops/patterns/repeated_rows.h"
#include "ops/reductions.h"
#include "ops/views.h"
#include "passes/fusion/storage.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

// Elements of a row in one block. The target says how many rows of a column.
constexpr int64_t kRowBlock = 4096;

// Whether a user reduces it along its last axis, as layer norm does.
bool isReducedInRows(mlir::Value value) {
  return llvm::any_of(value.getUsers(), [&](mlir::Operation* user) {
    auto reduction = llvm::dyn_cast<Reduces>(user);
    return reduction && reduction.reducedAxes() == llvm::ArrayRef(typeOf(value).rank() - 1);
  });
}

// The order of the operand that says most about it. A transposed one wins a tie, since row-major is
// also what a tensor gets when nothing decided, unless the result's rows are reduced next.
Axes preferredOrder(mlir::Operation* op) {
  Axes best = ShardingRule::sequence(typeOf(op->getResult(0)).rank());
  if (llvm::any_of(op->getUsers(), llvm::IsaPred<UpdateOp, YieldOp>)) return best;
  const bool wantsRows = isReducedInRows(op->getResult(0));
  int fewestStill = std::numeric_limits<int>::max();
  for (mlir::Value operand : op->getOperands()) {
    if (isGenerated(operand)) continue;
    int still = 0;
    const Axes order = memoryOrder(operand, &still);
    if (still < fewestStill ||
        (still == fewestStill && llvm::is_sorted(wantsRows ? order : best))) {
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
  llvm::cast<AxisWise>(moved).renumberAxes(back);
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

Tensor reduceMiddle(const Tensor& x, llvm::ArrayRef<int64_t> axes, Reduces op,
                    int64_t columnBlock) {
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
  if (const std::optional<int64_t> block = blockFor(space[0], space[1], space[2], columnBlock))
    result = reduceInBlocks(result, op.reduction(), 1, *block);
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
Tensor reduceInOrder(const Tensor& x, Reduces op, int64_t columnBlock) {
  Axes order = memoryOrder(x.value());
  llvm::erase_if(order, [&](int64_t axis) { return x.dim(axis) == 1; });
  Axes places(op.reducedAxes());
  if (order.size() < 3 || !llvm::is_contained(places, order.back()) ||
      llvm::is_contained(places, order[order.size() - 2]) ||
      x.dim(order.back()).constant().value_or(kShortRun) >= kShortRun)
    return reduceMiddle(x, places, op, columnBlock);
  llvm::erase(places, order.back());
  if (const std::optional<int64_t> count = extentOf(x, places).constant();
      count && *count < kShortRun)
    return reduceMiddle(x, op.reducedAxes(), op, columnBlock);
  const int64_t left =
      order.back() - llvm::count_if(places, [&](int64_t gone) { return gone < order.back(); });
  return reduceMiddle(reduceMiddle(x, places, op, columnBlock), left, op, columnBlock);
}

// The tensors of the same size from which a few pointwise ops compute `x`.
void collectSources(mlir::Value x, llvm::DenseSet<mlir::Value>& sources, int depth = 3) {
  if (typeOf(baseOf(x)).elements() != typeOf(x).elements() || !isDense(x) || isGenerated(x)) return;
  sources.insert(baseOf(x));
  mlir::Operation* op = baseOf(x).getDefiningOp();
  if (depth == 0 || !op || !op->hasTrait<Pointwise>()) return;
  for (const mlir::Value operand : op->getOperands()) collectSources(operand, sources, depth - 1);
}

// The sums over all but the last axis that read what a later reduction of that axis reads too.
llvm::DenseSet<mlir::Operation*> findSumsBesideRows(mlir::Block& body) {
  llvm::DenseSet<mlir::Operation*> found;
  llvm::DenseSet<mlir::Value> readInRows;
  for (const auto reductions = opsIn<Reduces>(body); Reduces op : llvm::reverse(reductions)) {
    const TensorType x = typeOf(op->getOperand(0));
    if (x.rank() < 2 || x.getShape().back().constant().value_or(0) < kShortRun) continue;
    if (op.reducedAxes() == llvm::ArrayRef(x.rank() - 1))
      collectSources(op->getOperand(0), readInRows);
    if (op.reducedAxes() != llvm::ArrayRef(ShardingRule::sequence(x.rank() - 1)) ||
        op.reduction() != Reduction::Sum)
      continue;
    llvm::DenseSet<mlir::Value> sources;
    collectSources(op->getOperand(0), sources, /*depth=*/1);
    if (llvm::set_intersects(sources, readInRows)) found.insert(op);
  }
  return found;
}

// A scan reads its stacks row-major. If a result that is wider than its operand followed that
// operand's layout, the copy would only move to the larger of the two.
bool widensForScan(mlir::Operation* op) {
  const mlir::Value result = op->getResult(0);
  const auto isStack = [](mlir::Operation* user) {
    return llvm::isa<View>(user) && isDense(user->getResult(0)) &&
           llvm::any_of(user->getUsers(), llvm::IsaPred<ScanOp>);
  };
  return llvm::any_of(result.getUsers(), isStack) &&
         typeOf(result).elements().typical() > typeOf(op->getOperand(0)).elements().typical();
}

// This comes before the layouts, since what is left of such a product needs none.
void dropRepeatedRows(Pass& pass) {
  bool changed = false;
  for (mlir::Operation* op : pass.ops()) {
    pass.b.moveBefore(op);
    const Tensor replacement = withoutRepeatedRows(pass.b, op);
    if (!replacement) continue;
    replace(op, replacement);
    changed = true;
  }
  if (changed) simplify(pass);
}

}  // namespace

void assignLayouts(Pass& pass) {
  const Target target = pass.recipe.describeTarget();
  // Where a scatter is slow, the products are the better way.
  if (!target.dividesLines) dropRepeatedRows(pass);
  llvm::DenseSet<mlir::Operation*> besideRows;
  if (target.rowsWithColumnSums > 0) besideRows = findSumsBesideRows(pass.body());
  for (mlir::Operation* op : pass.ops()) {
    pass.b.moveBefore(op);
    Tensor replacement;
    if (auto reduction = llvm::dyn_cast<Reduces>(op); reduction && !reduction.blockSize()) {
      const Tensor x = uncrossedFor(pass.b(op->getOperand(0)), reduction.reducedAxes());
      replacement = reduceInOrder(
          x, reduction, besideRows.erase(op) ? target.rowsWithColumnSums : target.columnBlock);
    } else if (auto rule = llvm::dyn_cast<LayoutRule>(op)) {
      if (!widensForScan(op)) replacement = rule.followLayout(pass.b);
    } else if (llvm::isa<AxisWise>(op) && llvm::isa<Elemental>(op)) {
      const Axes order = preferredOrder(op);
      if (!llvm::is_sorted(order)) replacement = computeInOrder(pass.b, op, order);
    }
    if (replacement) replace(op, replacement);
  }
  simplify(pass);
}

}  // namespace lockstep
