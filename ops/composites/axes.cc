#include "ops/composites/axes.h"

#include "ops/composites/unsupported.h"
#include "ops/generators.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/size/facts.h"
#include "ops/view_ops.h"
#include "ops/views.h"

namespace lockstep {

Axes axisRange(int64_t first, int64_t end) {
  Axes axes;
  for (int64_t axis = first; axis < end; ++axis) axes.push_back(axis);
  return axes;
}

Shape shapeWith(const Tensor& x, int64_t axis, llvm::ArrayRef<Size> extents) {
  Shape shape(x.shape().take_front(x.axis(axis)));
  llvm::append_range(shape, extents);
  llvm::append_range(shape, x.shape().drop_front(x.axis(axis) + 1));
  return shape;
}

Shape broadcastShape(llvm::ArrayRef<Size> a, llvm::ArrayRef<Size> b) {
  if (a.size() < b.size()) std::swap(a, b);
  Shape shape(a);
  for (auto [extent, other] : llvm::zip(llvm::reverse(shape), llvm::reverse(b))) {
    if (extent == 1) extent = other;
  }
  return shape;
}

Tensor flat(const Tensor& x) { return reshape(x, x.elements()); }

Tensor pick(const Tensor& x, int64_t axis, const Size& index) {
  return squeeze(slice(x, axis, index, 1), axis);
}

Tensor unflatten(const Tensor& x, int64_t axis, llvm::ArrayRef<Size> extents) {
  return reshape(x, shapeWith(x, axis, extents));
}

Tensor stack(llvm::ArrayRef<Tensor> parts, int64_t axis) {
  return concatenate(
      llvm::map_to_vector(parts, [&](const Tensor& x) { return unsqueeze(x, axis); }), axis);
}

Tensor repeatEach(const Tensor& x, int64_t axis, const Size& times) {
  if (times == 1) return x;
  axis = x.axis(axis);
  return flatten(broadcast(x, shapeWith(x, axis, {x.dim(axis), times}), axis + 1), axis, axis + 1);
}

Tensor keepAxes(const Tensor& reduced, const Tensor& x, llvm::ArrayRef<int64_t> axes) {
  Shape shape(x.shape());
  for (const int64_t axis : axes) shape[x.axis(axis)] = 1;
  return reshape(reduced, shape);
}

Tensor alongAxis(const Tensor& vector, const Tensor& x, int64_t axis) {
  Shape shape(x.rank() - x.axis(axis), 1);
  shape[0] = vector.elements();
  return reshape(vector, shape);
}

Tensor lowerTriangle(Builder& b, const Size& rows, const Size& columns, const Size& diagonal) {
  const Tensor row = iota(b, {rows, 1}, 0);
  return lessEqual(iota(b, columns), row + sizeLike(row, diagonal));
}

Tensor diagonal(const Tensor& x, int64_t first, int64_t second, int64_t offset) {
  first = x.axis(first);
  second = x.axis(second);
  expect(first != second, "a diagonal needs two different axes");
  const Size columns = x.dim(second);
  if (!columns.isConstant() && x.dim(first).isConstant())
    return diagonal(x, second, first, -offset);
  supportOnly(columns.isConstant(), "on a matrix whose size changes from step to step");
  const int64_t row = std::max<int64_t>(-offset, 0);
  const int64_t column = std::max<int64_t>(offset, 0);
  const Size count = Facts().simplify(max(min(x.dim(first) - row, columns - column), 0));
  const Tensor matrices = moveAxis(moveAxis(x, first, -1), second - (first < second ? 1 : 0), -1);
  const Size start = count == 0 ? 0 : columns * row + column;
  const Tensor merged = flatten(matrices, -2, -1);
  merged.value().getDefiningOp<ReshapeOp>().setDiagonal(true);
  return slice(merged, -1, start, count, columns.offset() + 1);
}

Tensor checkedIndex(const Tensor& index, const Size& extent) {
  return checked(cast(index, index.builder().getI64Type()), 0, extent, "index");
}

Tensor wrappedIndex(const Tensor& index, const Size& extent) {
  const Tensor valid = checked(cast(index, index.builder().getI64Type()), -extent, extent, "index");
  return select(less(valid, 0), valid + sizeLike(valid, extent), valid);
}

}  // namespace lockstep
