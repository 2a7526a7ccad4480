#include "ops/padding.h"

#include "ops/core/scalars.h"
#include "ops/generators.h"
#include "ops/indexing.h"
#include "ops/mesh.h"
#include "ops/padding_ops.h"
#include "ops/pointwise.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/padding.cc.inc"

namespace lockstep {

void addPaddingOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/padding.cc.inc"
      >();
}

// ------------------------------------------------------------------------------------------ pad

void PadOp::inferShapes(ShapeInference& s) {
  s.expectAxis(getAxis(), s.operand().rank());
  expect(getStep() != 0, "the step of a pad cannot be 0");
  expect(s.declared().rank() == s.operand().rank(), "a pad keeps its operand's rank");
  Shape shape(s.operand().getShape());
  shape[getAxis()] = s.declared().dim(getAxis());
  s.result(s.operand().getElement(), shape);
}

Tensor PadOp::gradient(Builder&, unsigned, Tensor g) {
  return slice(g, getAxis(), getStart(), typeOf(getOperand()).dim(getAxis()), getStep());
}

ShardingRule PadOp::shardingRule() {
  return partRule(getType().rank(), getAxis(), getStart(), getStep(),
                  getOperand().getType().dim(getAxis()), getType().dim(getAxis()));
}

Tensor PadOp::divide(Builder& b, PlacedTypes placed) {
  const Placement from = placed(getOperand()).getPlacement();
  const Placement to = placed(getResult()).getPlacement();
  if (to.axis != getAxis()) return {};
  const Size start = getStart();
  if (from != to || !exactDiv(start, to.rows * to.run))
    return shiftShares(b(getOperand()), from, to, -start);
  setStartAttr(SizeAttr::get(getContext(), floorDiv(start, to.rows) * to.local()));
  return {};
}

Tensor PadOp::simplify(Builder& b) {
  const Tensor x = b(getOperand());
  if (getStart() == 0 && getStep() == 1 && x.type() == getType()) return x;
  return x.elements() == 0 || constantValue(x) == 0 ? constant(b, getType(), 0) : Tensor();
}

void PadOp::renumberAxes(llvm::ArrayRef<int64_t> places) {
  setAxisAttr(mlir::IntegerAttr::get(getAxisAttr().getType(), places[getAxis()]));
}

bool PadOp::padsOperand() { return true; }

mlir::Value PadOp::emitElement(Emitter& e, llvm::ArrayRef<Size> index) {
  const Size offset = index[getAxis()] - getStart();
  Shape source(index);
  const Size i = source[getAxis()] = floorDiv(offset, getStep());
  return e.elementOrZero(
      getOperand(), source,
      allOf({equal(i * getStep(), offset), inRange(i, typeOf(getOperand()).dim(getAxis()))}));
}

Tensor pad(const Tensor& x, int64_t axis, const Size& start, const Size& extent, int64_t step) {
  axis = x.axis(axis);
  if (start == 0 && step == 1 && extent == x.dim(axis)) return x;
  Shape shape(x.shape());
  shape[axis] = extent;
  return x.builder().apply<PadOp>({x}, {{"axis", axis}, {"start", start}, {"step", step}},
                                  checkedType(x.element(), shape));
}

Tensor padWith(const Tensor& x, llvm::ArrayRef<Size> before, llvm::ArrayRef<Size> after,
               double fill) {
  expect(std::ssize(before) == x.rank() && std::ssize(after) == x.rank(),
         "padding must be given for every axis");
  auto withZeros = [&](Tensor padded) {
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      padded = pad(padded, axis, before[axis], before[axis] + x.dim(axis) + after[axis]);
    }
    return padded;
  };
  const Tensor padded = withZeros(x);
  if (fill == 0 || padded.value() == x.value()) return padded;
  Builder& b = x.builder();
  return select(withZeros(constant(b, x.type().with(b.getI1Type()), 1)), padded, fill);
}

// A sum of pads, so it fuses with its users, and its gradient is a view.
Tensor concatenate(llvm::ArrayRef<Tensor> parts, int64_t axis) {
  expect(!parts.empty(), "there is nothing to concatenate");
  Size extent;
  for (const Tensor& part : parts) {
    expect(part.rank() == parts.front().rank(), "tensors to concatenate must have one rank");
    extent += part.dim(axis);
  }
  Tensor whole;
  Size start;
  for (const Tensor& part : parts) {
    Tensor placed = pad(part, axis, start, extent);
    // Requires the other axes to be equal, where the sum alone would let them broadcast.
    if (whole) placed = broadcast(placed, whole.shape(), {});
    whole = whole ? whole + placed : placed;
    start += part.dim(axis);
  }
  return whole;
}

std::optional<Padded> asPadded(const Tensor& x) {
  auto op = x.value().getDefiningOp<PadOp>();
  if (!op || op.getStep() != 1) return std::nullopt;
  return Padded{x.builder()(op.getOperand()), op.getAxis(), op.getStart()};
}

// ------------------------------------------------------------------------------------------ put

void PutOp::inferShapes(ShapeInference& s) {
  s.expectSameElements(0, 1);
  s.expectAxis(getAxis(), std::min(s.operand(0).rank(), s.operand(1).rank()));
  Shape shape(s.operand().getShape());
  shape[getAxis()] = s.operand(1).dim(getAxis());
  auto reason = [] { return "the part must fit in the whole"; };
  s.same(shape, s.operand(1).getShape(), reason);
  s.require(lessEqual(getStart() + shape[getAxis()], s.operand().dim(getAxis())), reason);
  s.result(s.operand());
}

void PutOp::emitKernel(Emitter& e) {
  Shape index = e.parallel(getPart().getType().getShape());
  const mlir::Value element = e.element(getPart(), index);
  index[getAxis()] += getStart();
  e.storeResult(index, allOf({}), element);
}

Tensor put(const Tensor& base, const Tensor& part, int64_t axis, const Size& start) {
  return base.builder().apply<PutOp>({base, part}, {{"axis", base.axis(axis)}, {"start", start}});
}

// ----------------------------------------------------------------------------------------- fold

Size countWindows(ShapeInference& s, const Size& extent, int64_t size, int64_t step,
                  int64_t dilation) {
  expect(size > 0 && step > 0 && dilation > 0,
         "a window's size, step and dilation must be positive");
  const Size span = Size(size - 1) * dilation + 1;
  s.require(lessEqual(span, extent), [&] {
    return "a window of " + span.str() + " must fit in an axis of " + extent.str();
  });
  return floorDiv(extent - span, step) + 1;
}

static int64_t windowSize(FoldOp op) { return typeOf(op.getOperand()).getShape().back().offset(); }

// A fold has code for each window that may cover a place.
constexpr int64_t kMostOverlaps = 32;

// Without dilation, only every step'th element of a window can fall on a given place.
static int64_t overlaps(int64_t size, int64_t step, int64_t dilation) {
  return dilation == 1 && step > 0 ? llvm::divideCeilSigned(size, step) : size;
}

static int64_t overlaps(FoldOp op) {
  return overlaps(windowSize(op), op.getStep(), op.getDilation());
}

void FoldOp::inferShapes(ShapeInference& s) {
  s.expectAxis(getAxis(), s.operand().rank() - 1);
  expect(s.declared().rank() == s.operand().rank() - 1, "a fold drops its operand's last axis");
  expect(s.operand().getShape().back().isConstant(), "a window's size must be fixed");
  Shape shape(s.operand().getShape().drop_back());
  const Size extent = s.declared().dim(getAxis());
  s.same(shape[getAxis()], countWindows(s, extent, windowSize(*this), getStep(), getDilation()),
         [&] { return "the windows must cover an axis of " + extent.str(); });
  expect(overlaps(*this) <= kMostOverlaps, "too many windows overlap for a fold; use a scatter");
  shape[getAxis()] = extent;
  s.result(s.operand().getElement(), shape);
}

Tensor FoldOp::gradient(Builder&, unsigned, Tensor g) {
  return windows(g, getAxis(), windowSize(*this), getStep(), getDilation());
}

ShardingRule FoldOp::shardingRule() {
  ShardingRule rule = ShardingRule::alike(1, getType().rank(), getAxis());
  rule.operands[0].push_back(ShardingRule::kWhole);
  rule.linearIn = {{0}};
  return rule;
}

int64_t FoldOp::elementCost() { return 2 * overlaps(*this); }

// Each is read once; but a fold of a fold multiplies code, which this stops beyond small windows.
int64_t FoldOp::readsPerElement() { return overlaps(*this) > 3 ? overlaps(*this) : 1; }

mlir::Value FoldOp::emitElement(Emitter& e, llvm::ArrayRef<Size> index) {
  const Size& place = index[getAxis()];
  mlir::Value total;
  for (int64_t overlap = 0; overlap < overlaps(*this); ++overlap) {
    const Size within = getDilation() == 1 ? mod(place, getStep()) + overlap * getStep() : overlap;
    const Size first = place - within * getDilation();
    Shape source(index);
    const Size window = source[getAxis()] = floorDiv(first, getStep());
    source.push_back(within);
    const mlir::Value term =
        e.elementOrZero(getOperand(), source,
                        allOf({equal(window * getStep(), first), less(within, windowSize(*this)),
                               inRange(window, typeOf(getOperand()).dim(getAxis()))}));
    Scalars s(e.builder(), e.location(), getType().getElement());
    total = total ? s.combine(Reduction::Sum, total, term) : term;
  }
  return total;
}

Tensor fold(const Tensor& x, int64_t axis, const Size& extent, int64_t step, int64_t dilation) {
  if (axis < 0) axis += x.rank() - 1;
  expect(axis >= 0 && axis < x.rank() - 1, "there is no such axis to fold");
  Shape shape(x.shape().drop_back());
  shape[axis] = extent;
  Builder& b = x.builder();
  if (overlaps(x.dim(-1).offset(), step, dilation) > kMostOverlaps) {
    const Tensor places = windows(iota(b, extent), 0, x.dim(-1).offset(), step, dilation);
    return scatter(constant(b, checkedType(x.element(), shape), 0), places,
                   moveAxis(x, -1, axis + 1), axis, 0, Reduction::Sum);
  }
  return b.apply<FoldOp>({x}, {{"axis", axis}, {"step", step}, {"dilation", dilation}},
                         checkedType(x.element(), shape));
}

}  // namespace lockstep
