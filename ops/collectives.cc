#include "ops/collectives.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/collectives.cc.inc"

namespace lockstep {
namespace {

// A split tensor as [outer, rows, inner].
std::pair<Size, Size> aroundRows(TensorType type) {
  const Placement p = type.getPlacement();
  expect(p.isSplit(), "this program is already partitioned");
  return {product(type.getShape().take_front(p.axis)) * floorDiv(type.dim(p.axis), p.rows * p.run),
          p.run * product(type.getShape().drop_front(p.axis + 1))};
}

void inferMoved(ShapeInference& s) {
  expect(s.operand().with(s.declared().getPlacement()) == s.declared(),
         "only the placement may change");
  s.result(s.declared());
}

void inferPartitioned(ShapeInference& s) {
  expect(s.operand().rank() == 2 && s.declared().rank() == 2,
         "this collective needs a split tensor, or one rank's matrix");
  s.result(s.operand().getElement(), {s.operand().dim(0), s.declared().dim(1)});
}

}  // namespace

void addCollectiveOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/collectives.cc.inc"
      >();
}

void ReshardOp::inferShapes(ShapeInference& s) { inferMoved(s); }

void ShardOp::inferShapes(ShapeInference& s) {
  expect(s.operand().getPlacement().isReplicated() && s.declared().getPlacement().isSplit(),
         "a shard is a split part of a replicated tensor");
  inferMoved(s);
}

llvm::SmallVector<Tensor> ShardOp::partition(Builder& b, PlacedTypes placed) {
  const TensorType split = placed(getResult());
  const Placement p = split.getPlacement();
  return {takeRows(b(getOperand()), split, p.rows, p.first(), p.local())};
}

void AllGatherOp::inferShapes(ShapeInference& s) {
  s.operand().getPlacement().isSplit() ? inferMoved(s) : inferPartitioned(s);
}

llvm::SmallVector<Tensor> AllGatherOp::partition(Builder& b, PlacedTypes placed) {
  return {gatherParts(b(getOperand()), placed(getOperand()))};
}

void ReduceScatterOp::inferShapes(ShapeInference& s) {
  s.declared().getPlacement().isSplit() ? inferMoved(s) : inferPartitioned(s);
}

llvm::SmallVector<Tensor> ReduceScatterOp::partition(Builder& b, PlacedTypes placed) {
  const TensorType split = placed(getResult());
  const auto [outer, inner] = aroundRows(split);
  const Placement p = split.getPlacement();
  const Tensor part = b.apply<ReduceScatterOp>({reshape(b(getOperand()), {outer, p.rows * inner})},
                                               {{"kind", getKind()}, {"even", b.flag(p.even)}},
                                               split.with(Shape{outer, p.local() * inner}));
  return {reshape(part, p.localShape(split.getShape()))};
}

void AllReduceOp::inferShapes(ShapeInference& s) {
  expect(getKinds().size() == getParts().size(), "each part needs a kind");
  for (mlir::Value part : getParts())
    s.result(getOver() ? typeOf(part) : typeOf(part).with(Placement()));
}

void AllReduceOp::tune(Builder& b, const RewriteOptions& options) {
  if (options.target.reducesInt16) return;
  for (auto [part, total] : llvm::zip((*this)->getOpOperands(), getResults())) {
    if (!typeOf(total).getElement().isInteger(16)) continue;
    b.moveBefore(*this);
    part.set(cast(b(part.get()), b.getI32Type()).value());
    total.setType(part.get().getType());
    b.moveAfter(*this);
    const mlir::Value back = cast(b(total), b.getI16Type()).value();
    total.replaceAllUsesExcept(back, back.getDefiningOp());
  }
}

void ShardFlatOp::inferShapes(ShapeInference& s) {
  expect(s.operand().rank() == 1 && s.operand().elements().isFixed(),
         "only a vector of fixed length can be sharded");
  s.result(s.operand());
}

Tensor ShardFlatOp::simplify(Builder& b) {
  auto inner = getOperand().getDefiningOp<UnshardFlatOp>();
  return inner ? b(inner.getOperand()) : Tensor();
}

void UnshardFlatOp::inferShapes(ShapeInference& s) { s.result(s.operand()); }

void DivideRowsOp::inferShapes(ShapeInference& s) {
  expect(s.operand().rank() == 1, "only a vector's rows can be divided");
  s.result(s.operand());
}

Tensor divideRows(const Tensor& vector) { return vector.builder().apply<DivideRowsOp>({vector}); }

void PlacementCastOp::inferShapes(ShapeInference& s) {
  expect(s.operand().getElement() == s.declared().getElement() &&
             s.operand().rank() == s.declared().rank(),
         "a part has the element type and the rank of the whole");
  s.result(s.declared());
}

llvm::SmallVector<Tensor> PlacementCastOp::partition(Builder& b, PlacedTypes) {
  return {b(getOperand())};
}

Tensor shardFlat(const Tensor& x) {
  return x.builder().apply<ShardFlatOp>({reshape(x, x.elements())});
}

Tensor unshardFlat(const Tensor& sharded, llvm::ArrayRef<Size> shape) {
  return reshape(sharded.builder().apply<UnshardFlatOp>({sharded}), shape);
}

Tensor toLocal(const Tensor& placed) {
  const TensorType type = placed.type();
  return fromLocal(placed, type.with(type.getPlacement().localShape(type.getShape())));
}

Tensor fromLocal(const Tensor& part, TensorType placed) {
  return part.builder().apply<PlacementCastOp>({part}, {}, placed);
}

Tensor gatherParts(const Tensor& part, TensorType split) {
  const auto [outer, inner] = aroundRows(split);
  const Placement p = split.getPlacement();
  Builder& b = part.builder();
  const Tensor whole =
      b.apply<AllGatherOp>({reshape(part, {outer, p.local() * inner})}, {{"even", b.flag(p.even)}},
                           split.with(Shape{outer, p.rows * inner}));
  return reshape(whole, split.getShape());
}

Tensor takeRows(const Tensor& x, TensorType split, const Size& held, const Size& start,
                const Size& count) {
  const int64_t axis = split.getPlacement().axis + 1;
  return reshape(slice(reshape(x, exposingRows(split, held)), axis, start, count),
                 withRows(split, count));
}

Tensor putRows(const Tensor& x, TensorType split, const Size& held, const Size& start,
               const Size& count) {
  const int64_t axis = split.getPlacement().axis + 1;
  return reshape(pad(reshape(x, exposingRows(split, count)), axis, start, held),
                 withRows(split, held));
}

Shape exposingRows(TensorType split, const Size& rows) {
  const Placement p = split.getPlacement();
  Shape shape(split.getShape());
  shape[p.axis] = floorDiv(split.dim(p.axis), p.rows * p.run);
  shape.insert(shape.begin() + p.axis + 1, {rows, p.run});
  return shape;
}

Shape withRows(TensorType split, const Size& rows) {
  const Placement p = split.getPlacement();
  Shape shape(split.getShape());
  if (p.isSplit()) shape[p.axis] = floorDiv(shape[p.axis], p.rows) * rows;
  return shape;
}

}  // namespace lockstep
