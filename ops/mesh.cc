#include "ops/mesh.h"

#include "ops/collectives.h"
#include "ops/generators.h"
#include "ops/indexing.h"
#include "ops/pointwise.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/mesh.cc.inc"

namespace lockstep {
namespace {

// A folded split deals out the rows in the order 0, n - 1, 1, n - 2, ..., and each rank then keeps
// its own in ascending order. These are the rows of the rank that was dealt the one at `turn`.
struct FoldedShare {
  FoldedShare(const Placement& p, const Tensor& turn) {
    const Tensor rows = sizeLike(turn, p.rows);
    const Tensor most = sizeLike(turn, p.most());
    first = turn / most * most;
    const Tensor end = minimum(first + most, rows);
    low = (first + 1) / 2;
    lowCount = (end + 1) / 2 - low;
    high = rows - end / 2;
  }

  Tensor first;  // among all the ranks' rows, one share after another
  Tensor low, lowCount, high;
};

// Which row stands at each place when the shares follow each other.
Tensor foldedOrder(Builder& b, const Placement& p) {
  const Tensor place = iota(b, p.rows);
  const FoldedShare own(p, place);
  const Tensor i = place - own.first;
  return select(less(i, own.lowCount), own.low + i, own.high + i - own.lowCount);
}

// The inverse of that.
Tensor foldedPlaces(Builder& b, const Placement& p) {
  const Tensor row = iota(b, p.rows);
  const Tensor mirrored = sizeLike(row, p.rows - 1) - row;
  const Tensor isLow = lessEqual(row, mirrored);
  const FoldedShare own(p, select(isLow, row * 2, mirrored * 2 + 1));
  return own.first + select(isLow, row - own.low, own.lowCount + row - own.high);
}

// Only the axes that a collective leaves alone may be split further.
ShardingRule besideAxes(mlir::Operation* op, llvm::ArrayRef<int64_t> axes, bool linear) {
  ShardingRule rule = ShardingRule::alike(1, typeOf(op->getResult(0)).rank());
  for (const int64_t axis : axes) rule.keepWhole(axis);
  if (linear) rule.linearIn = {{0}};
  return rule;
}

// The result has its own extents along `axes`.
void inferChanged(ShapeInference& s, llvm::ArrayRef<int64_t> axes) {
  expect(s.declared().rank() == s.operand().rank(), "a collective keeps its operand's rank");
  s.expectAxes(axes, s.operand().rank());
  Shape shape(s.operand().getShape());
  for (const int64_t axis : axes) shape[axis] = s.declared().dim(axis);
  s.result(s.operand().getElement(), shape);
}

}  // namespace

void addMeshOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/mesh.cc.inc"
      >();
}

MeshAxis meshAxisOf(mlir::Operation* collective) {
  const auto over = collective->getAttrOfType<mlir::StringAttr>("over");
  return parseMeshAxis(over ? over.getValue() : "").value_or(MeshAxis::Data);
}

void MeshAllGatherOp::inferShapes(ShapeInference& s) { inferChanged(s, getAxis()); }
ShardingRule MeshAllGatherOp::shardingRule() { return besideAxes(*this, getAxis(), true); }

void MeshReduceScatterOp::inferShapes(ShapeInference& s) { inferChanged(s, getAxis()); }
ShardingRule MeshReduceScatterOp::shardingRule() {
  return besideAxes(*this, getAxis(), getKind() == nameOf(Reduction::Sum));
}

void MeshAllReduceOp::inferShapes(ShapeInference& s) { inferChanged(s, {}); }
ShardingRule MeshAllReduceOp::shardingRule() {
  return besideAxes(*this, {}, getKind() == nameOf(Reduction::Sum));
}

void AllToAllOp::inferShapes(ShapeInference& s) { inferChanged(s, {0, 1}); }
ShardingRule AllToAllOp::shardingRule() { return besideAxes(*this, {0, 1}, true); }

void HaloOp::inferShapes(ShapeInference& s) { inferChanged(s, getAxis()); }
ShardingRule HaloOp::shardingRule() { return besideAxes(*this, getAxis(), true); }

Tensor keepShare(const Tensor& whole, TensorType split) {
  const Placement p = split.getPlacement();
  if (!p.folded) return takeRows(whole, split, p.rows, p.first(), p.local());
  const Tensor own = slice(foldedOrder(whole.builder(), p), 0, p.first(), p.local());
  return reshape(gather(reshape(whole, exposingRows(split, p.rows)), own, p.axis + 1),
                 p.localShape(split.getShape()));
}

Tensor gatherShares(const Tensor& part, TensorType split, std::optional<int64_t> copy) {
  Builder& b = part.builder();
  const Placement p = split.getPlacement();
  const mlir::Attribute number = copy ? b.getI64IntegerAttr(*copy) : nullptr;
  Tensor all =
      b.apply<MeshAllGatherOp>({reshape(part, exposingRows(split, p.local()))},
                               {{"over", nameOf(p.over)}, {"axis", p.axis + 1}, {"copy", number}},
                               split.with(exposingRows(split, p.rows)));
  if (p.folded) all = gather(all, foldedPlaces(b, p), p.axis + 1);
  return reshape(all, split.getShape());
}

Tensor reduceOver(const Tensor& part, MeshAxis over, Reduction reduction) {
  return part.builder().apply<MeshAllReduceOp>(
      {part}, {{"over", nameOf(over)}, {"kind", nameOf(reduction)}}, part.type());
}

Tensor reduceToShare(const Tensor& part, TensorType split, Reduction reduction) {
  Builder& b = part.builder();
  const Placement p = split.getPlacement();
  Tensor all = reshape(part, exposingRows(split, p.rows));
  if (p.folded) all = gather(all, foldedOrder(b, p), p.axis + 1);
  const Tensor own = b.apply<MeshReduceScatterOp>(
      {all}, {{"over", nameOf(p.over)}, {"axis", p.axis + 1}, {"kind", nameOf(reduction)}},
      split.with(exposingRows(split, p.local())));
  return reshape(own, p.localShape(split.getShape()));
}

Tensor swapShares(const Tensor& part, TensorType from, TensorType to) {
  const Placement columns = from.getPlacement();
  Placement rows = to.getPlacement();
  const Shape exposed = exposingRows(from, columns.local());
  const bool rowsLater = rows.axis > columns.axis;
  rows.axis += rowsLater ? 2 : 0;
  const Tensor both = reshape(part, exposingRows(from.with(exposed).with(rows), rows.rows));
  Axes order = {rows.axis + 1, columns.axis + (rowsLater ? 1 : 3)};
  for (int64_t axis = 0; axis < both.rank(); ++axis) {
    if (axis != order[0] && axis != order[1]) order.push_back(axis);
  }
  const Tensor sent = transpose(both, order);
  Shape shape(sent.shape());
  shape[0] = rows.local();
  shape[1] = columns.rows;
  const Tensor received =
      part.builder().apply<AllToAllOp>({sent}, {{"over", nameOf(rows.over)}}, from.with(shape));
  return reshape(transpose(received, inverse(order)), to.getPlacement().localShape(to.getShape()));
}

Tensor placesOf(Builder& b, TensorType split) {
  const Placement p = split.getPlacement();
  const Tensor all = iota(b, split.dim(p.axis));
  return keepShare(all, all.type().with(p.along(0, p.run)));
}

Tensor halo(const Tensor& part, const Placement& split, const Size& start, const Size& stride,
            const Size& count) {
  Shape shape(part.shape());
  shape[split.axis] = count;
  return part.builder().apply<HaloOp>({part},
                                      {{"over", nameOf(split.over)},
                                       {"axis", split.axis},
                                       {"rows", split.rows},
                                       {"start", start},
                                       {"stride", stride}},
                                      part.type().with(shape));
}

Tensor shiftShares(const Tensor& part, const Placement& from, const Placement& to,
                   const Size& start) {
  return slice(halo(part, from, start, to.most(), to.most()), to.axis, 0, to.local());
}

// A cut into a few equal parts, as of a fused projection, leaves each rank its share of every part.
// One that only trims the ends moves the edges of the shares.
ShardingRule partRule(int64_t rank, int64_t axis, const Size& start, int64_t step,
                      const Size& count, const Size& extent) {
  using Kind = ShardingRule::Limit::Kind;
  constexpr int64_t kMostParts = 16;
  ShardingRule rule = ShardingRule::alike(1, rank);
  rule.linearIn = {{0}};
  const Size period = commonFactor(commonFactor(count, extent), start);
  if (step == 1 && period != 1 && period.typical() * kMostParts >= extent.typical()) {
    rule.limits = {{axis, Kind::Periodic, period}};
  } else if (step == 1 && count.typical() > std::max<int64_t>(1, extent.typical() / 2)) {
    rule.limits = {{axis, Kind::Shifted}};
  } else {
    rule.keepWhole(axis);
  }
  return rule;
}

}  // namespace lockstep
