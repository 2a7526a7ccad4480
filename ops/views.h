// Ops that renumber elements; see views.td. Results share their operand's memory, and a function
// that would change nothing returns the operand itself. Axes may be negative.

#ifndef OPS_VIEWS_H_
#define OPS_VIEWS_H_

#include "ops/core/builder.h"

namespace lockstep {

void addViewOps(GraphDialect& dialect);

Tensor transpose(const Tensor& x, llvm::ArrayRef<int64_t> order);
Tensor swapAxes(const Tensor& x, int64_t a, int64_t b);
Tensor moveAxis(const Tensor& x, int64_t from, int64_t to);
Axes inverse(llvm::ArrayRef<int64_t> order);

// One extent may be Size::unknown(), and is then worked out.
Tensor reshape(const Tensor& x, llvm::ArrayRef<Size> shape);
// The same, but an error unless the strides let it share memory.
Tensor view(const Tensor& x, llvm::ArrayRef<Size> shape);
// Merges the axes from `first` to `last`, both included.
Tensor flatten(const Tensor& x, int64_t first, int64_t last);
Tensor unsqueeze(const Tensor& x, int64_t axis);
// The axis must have extent 1.
Tensor squeeze(const Tensor& x, int64_t axis);

// `axes`, ascending, are those of `shape` that `x` lacks.
Tensor broadcast(const Tensor& x, llvm::ArrayRef<Size> shape, llvm::ArrayRef<int64_t> axes);
// NumPy's rule, in which only a literal 1 expands.
Tensor broadcastTo(const Tensor& x, llvm::ArrayRef<Size> shape);
// Gives each operand of a pointwise op the shape of its result.
void broadcastOperands(Builder& b, mlir::Operation* op);

// `count` elements from `start`, `step` apart; the step may be negative. All must exist.
Tensor slice(const Tensor& x, int64_t axis, const Size& start, const Size& count, int64_t step = 1);
Tensor flip(const Tensor& x, int64_t axis);
// All the whole windows along `axis`. A new last axis runs through each.
Tensor windows(const Tensor& x, int64_t axis, int64_t size, int64_t step, int64_t dilation = 1);

Tensor detach(const Tensor& x);
Tensor straightThrough(const Tensor& value, const Tensor& path);
Tensor optimizationBarrier(const Tensor& x);
// A tensor with memory of its own, as `clone` makes. `order` lists its axes from the outermost in
// memory; empty means row-major.
Tensor copy(const Tensor& x, llvm::ArrayRef<int64_t> order = {});

}  // namespace lockstep

#endif  // OPS_VIEWS_H_
