// Rearrangements of axes that several families of ops share. Axes may be negative.

#ifndef OPS_COMPOSITES_AXES_H_
#define OPS_COMPOSITES_AXES_H_

#include "ops/core/builder.h"

namespace lockstep {

using Tensors = llvm::SmallVector<Tensor>;

// first, first + 1, ..., end - 1
Axes axisRange(int64_t first, int64_t end);
// The shape of `x` with `axis` replaced by `extents`.
Shape shapeWith(const Tensor& x, int64_t axis, llvm::ArrayRef<Size> extents);
Shape broadcastShape(llvm::ArrayRef<Size> a, llvm::ArrayRef<Size> b);

// All the elements as a vector.
Tensor flat(const Tensor& x);
// x[..., index, ...]
Tensor pick(const Tensor& x, int64_t axis, const Size& index);
Tensor unflatten(const Tensor& x, int64_t axis, llvm::ArrayRef<Size> extents);
Tensor stack(llvm::ArrayRef<Tensor> parts, int64_t axis);
// Each element `times` times in a row.
Tensor repeatEach(const Tensor& x, int64_t axis, const Size& times);
// A reduction of `x` over `axes`, with an extent of 1 for each of them.
Tensor keepAxes(const Tensor& reduced, const Tensor& x, llvm::ArrayRef<int64_t> axes);
// A vector shaped to broadcast along `axis` of `x`.
Tensor alongAxis(const Tensor& vector, const Tensor& x, int64_t axis);
// Whether each place of a matrix has column - row <= `diagonal`.
Tensor lowerTriangle(Builder& b, const Size& rows, const Size& columns, const Size& diagonal);
// The elements with i[second] - i[first] == `offset`, along a new last axis. It is a view.
Tensor diagonal(const Tensor& x, int64_t first, int64_t second, int64_t offset);

// The user's indices as int64, checked to lie in [0, extent).
Tensor checkedIndex(const Tensor& index, const Size& extent);
// The same, where a negative one counts from the end.
Tensor wrappedIndex(const Tensor& index, const Size& extent);

}  // namespace lockstep

#endif  // OPS_COMPOSITES_AXES_H_
