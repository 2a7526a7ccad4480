// Rewrites the program as one rank sees it. A split axis gets the extent of that rank's part, in
// terms of the symbols `batch.local` and `batch.first`, so the one program serves any number of
// ranks and any split. Placements disappear, and a shard becomes a slice.

#include "llvm/ADT/TypeSwitch.h"
#include "ops/collectives.h"
#include "ops/generators.h"
#include "ops/indexing_ops.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "ops/views.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

// A split tensor as [outer, rows, inner].
std::pair<Size, Size> aroundRows(TensorType type) {
  const Placement p = type.getPlacement();
  expect(p.isSplit(), "this program is already partitioned");
  return {product(type.getShape().take_front(p.axis)) * floorDiv(type.dim(p.axis), p.rows * p.run),
          p.run * product(type.getShape().drop_front(p.axis + 1))};
}

Tensor shard(const Tensor& whole, TensorType split) {
  const Placement p = split.getPlacement();
  return takeRows(whole, split, p.rows, p.first(), p.local());
}

Tensor allGather(const Tensor& part, TensorType split) {
  const auto [outer, inner] = aroundRows(split);
  const Placement p = split.getPlacement();
  Builder& b = part.builder();
  const Tensor whole =
      b.apply<AllGatherOp>({reshape(part, {outer, p.local() * inner})}, {{"even", b.flag(p.even)}},
                           split.with(Shape{outer, p.rows * inner}));
  return reshape(whole, split.getShape());
}

Tensor reduceScatter(const Tensor& partial, TensorType split, llvm::StringRef kind) {
  const auto [outer, inner] = aroundRows(split);
  const Placement p = split.getPlacement();
  const Tensor part = partial.builder().apply<ReduceScatterOp>(
      {reshape(partial, {outer, p.rows * inner})},
      {{"kind", kind}, {"even", partial.builder().flag(p.even)}},
      split.with(Shape{outer, p.local() * inner}));
  return reshape(part, p.localShape(split.getShape()));
}

// The picked elements are rows in their own right, split as the mask was. The count for each of the
// mask's rows is enough for every rank to work out its share.
void count(const Tensor& mask, TensorType placed, llvm::StringRef symbol) {
  Builder& b = mask.builder();
  const Tensor ones = cast(mask, b.getI64Type());
  const Placement p = placed.getPlacement();
  if (!p.isSplit()) {
    readSize(sum(ones, 0), symbol, ones.dim(0));
    return;
  }
  const Tensor own = sum(reshape(ones, {localRows(p.rows), p.run}), 1);
  const Tensor all =
      allGather(own, own.type().with(Shape{p.rows}).with(Placement::split(0, p.rows)));
  const Tensor earlier = less(iota(b, p.rows), sizeLike(all, firstRow(p.rows)));
  const Tensor first = sum(select(earlier, all, 0), 0);
  const Tensor local = sum(own, 0);
  const Size picked = readSize(sum(all, 0), symbol, placed.dim(0));
  readSize(first, firstRow(picked).asSymbol(), firstRow(p.rows) * p.run);
  readSize(local, localRows(picked).asSymbol(), ones.dim(0));
}

}  // namespace

void partition(Pass& pass) {
  Builder& b = pass.b;
  llvm::DenseMap<mlir::Value, TensorType> placed;
  auto noteWhole = [&](mlir::Operation* op, mlir::Value value) {
    op->setAttr("whole", ShapeAttr::get(b.getContext(), Shape(placed.at(value).getShape())));
  };
  for (mlir::Operation* op : pass.ops()) {
    for (mlir::Value result : op->getResults()) {
      const TensorType type = placed[result] = typeOf(result);
      result.setType(type.with(type.getPlacement().localShape(type.getShape())));
    }
    if (llvm::isa<InputOp>(op)) noteWhole(op, op->getResult(0));
    if (llvm::isa<OutputOp>(op)) noteWhole(op, op->getOperand(0));
  }

  // Backwards, so that an op's operands are still the values whose placements were noted.
  const std::vector<mlir::Operation*> ops = pass.ops();
  for (mlir::Operation* op : llvm::reverse(ops)) {
    b.moveBefore(op);
    if (auto composite = llvm::dyn_cast<Composite>(op)) {
      decomposeOp(b, composite);
      continue;
    }
    if (!llvm::isa<ShardOp, AllGatherOp, ReduceScatterOp, CountOp, RegardOp>(op)) continue;
    const Tensor x = b(op->getOperand(0));
    auto replace = [&](const Tensor& local) { op->getResult(0).replaceAllUsesWith(local.value()); };
    llvm::TypeSwitch<mlir::Operation*>(op)
        .Case([&](CountOp own) { count(x, placed.at(x.value()), own.getSymbol()); })
        .Case([&](RegardOp) { replace(x); })
        .Case([&](ShardOp own) { replace(shard(x, placed.at(own))); })
        .Case([&](AllGatherOp) { replace(allGather(x, placed.at(x.value()))); })
        .Case(
            [&](ReduceScatterOp own) { replace(reduceScatter(x, placed.at(own), own.getKind())); });
    op->erase();
  }
  simplify(pass);
}

}  // namespace lockstep
