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
  // Only the split axis is regrouped, so the others may lie in memory in any order.
  Shape shape(split.getShape());
  shape[p.axis] = floorDiv(split.dim(p.axis), p.rows * p.run);
  shape.insert(shape.begin() + p.axis + 1, {p.rows, p.run});
  return reshape(slice(reshape(whole, shape), p.axis + 1, firstRow(p.rows), localRows(p.rows)),
                 p.localShape(split.getShape()));
}

Tensor allGather(const Tensor& part, TensorType split) {
  const auto [outer, inner] = aroundRows(split);
  const Size rows = split.getPlacement().rows;
  const Tensor whole =
      part.builder().apply<AllGatherOp>({reshape(part, {outer, localRows(rows) * inner})}, {},
                                        split.with(Shape{outer, rows * inner}));
  return reshape(whole, split.getShape());
}

Tensor reduceScatter(const Tensor& partial, TensorType split, llvm::StringRef kind) {
  const auto [outer, inner] = aroundRows(split);
  const Placement p = split.getPlacement();
  const Tensor part = partial.builder().apply<ReduceScatterOp>(
      {reshape(partial, {outer, p.rows * inner})}, {{"kind", kind}},
      split.with(Shape{outer, localRows(p.rows) * inner}));
  return reshape(part, p.localShape(split.getShape()));
}

// The picked elements are rows in their own right, split as the mask was. The count for each of the
// mask's rows is enough for every rank to work out its share.
void count(const Tensor& mask, TensorType placed, llvm::StringRef symbol) {
  Builder& b = mask.builder();
  const Tensor ones = cast(mask, b.getI64Type());
  const Placement p = placed.getPlacement();
  if (!p.isSplit()) {
    readSize(sum(ones, 0), symbol);
    return;
  }
  const Tensor own = sum(reshape(ones, {localRows(p.rows), p.run}), 1);
  const Tensor all =
      allGather(own, own.type().with(Shape{p.rows}).with(Placement::split(0, p.rows)));
  const Tensor earlier = less(iota(b, p.rows), sizeLike(all, firstRow(p.rows)));
  const Tensor first = sum(select(earlier, all, 0), 0);
  const Tensor local = sum(own, 0);
  const Size picked = readSize(sum(all, 0), symbol);
  readSize(first, firstRow(picked).asSymbol());
  readSize(local, localRows(picked).asSymbol());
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
    if (!llvm::isa<ShardOp, AllGatherOp, ReduceScatterOp, CountOp>(op)) continue;
    const Tensor x = b(op->getOperand(0));
    auto replace = [&](const Tensor& local) { op->getResult(0).replaceAllUsesWith(local.value()); };
    llvm::TypeSwitch<mlir::Operation*>(op)
        .Case([&](CountOp own) { count(x, placed.at(x.value()), own.getSymbol()); })
        .Case([&](ShardOp own) { replace(shard(x, placed.at(own))); })
        .Case([&](AllGatherOp) { replace(allGather(x, placed.at(x.value()))); })
        .Case(
            [&](ReduceScatterOp own) { replace(reduceScatter(x, placed.at(own), own.getKind())); });
    op->erase();
  }
  simplify(pass);
}

}  // namespace lockstep
