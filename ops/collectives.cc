#include "ops/collectives.h"
#include "ops/padding.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/collectives.cc.inc"

namespace lockstep {
namespace {

// Only the split axis is regrouped, so the others may lie in memory in any order.
Shape exposingRows(TensorType split, const Size& rows) {
  const Placement p = split.getPlacement();
  Shape shape(split.getShape());
  shape[p.axis] = floorDiv(split.dim(p.axis), p.rows * p.run);
  shape.insert(shape.begin() + p.axis + 1, {rows, p.run});
  return shape;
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

void AllGatherOp::inferShapes(ShapeInference& s) {
  s.operand().getPlacement().isSplit() ? inferMoved(s) : inferPartitioned(s);
}

void ReduceScatterOp::inferShapes(ShapeInference& s) {
  s.declared().getPlacement().isSplit() ? inferMoved(s) : inferPartitioned(s);
}

void AllReduceOp::inferShapes(ShapeInference& s) {
  expect(getKinds().size() == getParts().size(), "each part needs a kind");
  for (mlir::Value part : getParts()) s.result(typeOf(part).with(Placement()));
}

void DisperseOp::inferShapes(ShapeInference& s) {
  expect(s.operand().rank() == 1 && s.operand().elements().isConstant(),
         "only a vector of fixed length can be dispersed");
  s.result(s.operand());
}

Tensor DisperseOp::simplify(Builder& b) {
  auto inner = getOperand().getDefiningOp<CollectOp>();
  return inner ? b(inner.getOperand()) : Tensor();
}

void CollectOp::inferShapes(ShapeInference& s) { s.result(s.operand()); }

void RegardOp::inferShapes(ShapeInference& s) {
  expect(s.operand().getElement() == s.declared().getElement() &&
             s.operand().rank() == s.declared().rank(),
         "a part has the element type and the rank of the whole");
  s.result(s.declared());
}

Tensor disperse(const Tensor& x) {
  return x.builder().apply<DisperseOp>({reshape(x, x.elements())});
}

Tensor collect(const Tensor& dispersed, llvm::ArrayRef<Size> shape) {
  return reshape(dispersed.builder().apply<CollectOp>({dispersed}), shape);
}

Tensor ownPart(const Tensor& placed) {
  const TensorType type = placed.type();
  return regardAs(placed, type.with(type.getPlacement().localShape(type.getShape())));
}

Tensor regardAs(const Tensor& part, TensorType placed) {
  return part.builder().apply<RegardOp>({part}, {}, placed);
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

Shape withRows(TensorType split, const Size& rows) {
  const Placement p = split.getPlacement();
  Shape shape(split.getShape());
  if (p.isSplit()) shape[p.axis] = floorDiv(shape[p.axis], p.rows) * rows;
  return shape;
}

}  // namespace lockstep
