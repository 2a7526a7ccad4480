#include "ops/normalization.h"

#include <limits>

#include "ops/core/interfaces.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"

#define GET_OP_CLASSES
#include "ops/normalization.h.inc"
#define GET_OP_CLASSES
#include "ops/normalization.cc.inc"

namespace lockstep {
namespace {

Tensor makeSoftmax(const Tensor& x, int64_t axis, bool log, bool masked) {
  Builder& b = x.builder();
  return b.apply<SoftmaxOp>(
      {x}, {{"axis", x.axis(axis)}, {"log", b.flag(log)}, {"masked", b.flag(masked)}});
}

// The means of two tensors. Both sums come first, so that they can share a pass and a collective.
std::pair<Tensor, Tensor> means(const Tensor& x, const Tensor& y, llvm::ArrayRef<int64_t> axes) {
  const Tensor first = sum(x, axes);
  const Tensor second = sum(y, axes);
  const Tensor count = sizeLike(first, extentOf(x, axes));
  return {first / count, second / count};
}

}  // namespace

void addNormalizationOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/normalization.cc.inc"
      >();
}

// -------------------------------------------------------------------------------------- softmax

void SoftmaxOp::inferShapes(ShapeInference& s) {
  s.expectAxis(getAxis(), s.operand().rank());
  expect(isFloat(s.operand().getElement()), "softmax takes floats");
  s.result(s.operand());
}

// With p the softmax, dp_i/dx_j = p_i * ([i = j] - p_j).
Tensor SoftmaxOp::gradient(Builder& b, unsigned, Tensor g) {
  const Tensor r = b(getResult());
  if (getLog()) return g - exp(r) * unreduce(sum(g, getAxis()), g, getAxis());
  return r * (g - unreduce(sum(g * r, getAxis()), g, getAxis()));
}

llvm::SmallVector<Tensor> SoftmaxOp::decompose(Builder& b) {
  const Tensor x = b(getOperand());
  Tensor largest = reduce(x, Reduction::Max, getAxis());
  if (getMasked()) {
    largest = select(equal(largest, -std::numeric_limits<double>::infinity()), 0, largest);
  }
  const Tensor shifted = x - unreduce(largest, x, getAxis());
  const Tensor weights = exp(shifted);
  Tensor total = sum(weights, getAxis());
  if (getMasked()) total = select(equal(total, 0), 1, total);
  if (getLog()) return {shifted - unreduce(log(total), x, getAxis())};
  return {weights * unreduce(1 / total, x, getAxis())};
}

Tensor softmax(const Tensor& x, int64_t axis) { return makeSoftmax(x, axis, false, false); }
Tensor logSoftmax(const Tensor& x, int64_t axis) { return makeSoftmax(x, axis, true, false); }
Tensor maskedSoftmax(const Tensor& x, int64_t axis) { return makeSoftmax(x, axis, false, true); }

// ------------------------------------------------------------------------------------ normalize

void NormalizeOp::inferShapes(ShapeInference& s) {
  s.expectAxes(getAxes(), s.operand().rank());
  expect(isFloat(s.operand().getElement()), "normalisation takes floats");
  Shape statistics(s.operand().getShape());
  for (int64_t axis : llvm::reverse(getAxes())) statistics.erase(statistics.begin() + axis);
  s.result(s.operand());
  s.result(s.operand().with(statistics));
  s.result(s.operand().with(statistics));
}

// With y = (x - mean) * scale:  dx = scale * (g - mean(g) - y * mean(g * y)).
Tensor NormalizeOp::gradient(Builder& b, unsigned, Tensor g) {
  const Tensor y = b(getResult());
  auto spread = [&](const Tensor& statistic) { return unreduce(statistic, y, getAxes()); };
  const auto [shift, slope] = means(g, g * y, getAxes());
  const Tensor scale = rsqrt(b(getVariance()) + getEpsilon().convertToDouble());
  return (g - spread(shift) - y * spread(slope)) * spread(scale);
}

llvm::SmallVector<Tensor> NormalizeOp::decompose(Builder& b) {
  const Tensor x = b(getOperand());
  auto spread = [&](const Tensor& statistic) { return unreduce(statistic, x, getAxes()); };
  Tensor centre;
  Tensor variance;
  const bool rows = getAxes().empty() || getAxes().front() + std::ssize(getAxes()) == x.rank();
  if (rows || x.element().isF64()) {
    // A row stays in cache for a second pass.
    centre = mean(x, getAxes());
    const Tensor deviation = x - spread(centre);
    variance = mean(deviation * deviation, getAxes());
  } else {
    // One pass over memory, and one collective. Double precision absorbs the cancellation.
    const Tensor wide = cast(x, b.getF64Type());
    const auto [first, second] = means(wide, wide * wide, getAxes());
    centre = cast(first, x.element());
    variance = cast(relu(second - first * first), x.element());
  }
  const Tensor scale = rsqrt(variance + getEpsilon().convertToDouble());
  return {(x - spread(centre)) * spread(scale), centre, variance};
}

Normalized normalize(const Tensor& x, llvm::ArrayRef<int64_t> axes, double epsilon) {
  Builder& b = x.builder();
  auto op = b.make<NormalizeOp>(
      x.value(), {{"axes", sortedAxes(x, axes)}, {"epsilon", b.getF64FloatAttr(epsilon)}},
      {x.type(), x.type(), x.type()});
  return {b(op.getResult()), b(op.getMean()), b(op.getVariance())};
}

}  // namespace lockstep
