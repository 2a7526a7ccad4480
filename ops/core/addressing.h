// Where the elements of a chain of views lie in the row-major tensor under it.

#ifndef OPS_CORE_ADDRESSING_H_
#define OPS_CORE_ADDRESSING_H_

#include <optional>

#include "ops/core/dialect.h"

namespace lockstep {

// The value under all the views on `value`.
mlir::Value baseOf(mlir::Value value);

// Repeats a view at the builder's place, on another operand of the same shape.
mlir::Value viewOn(mlir::OpBuilder& b, mlir::Operation* view, mlir::Value operand);
// Repeats all the views on `value` at the builder's place, on another base of the same shape.
mlir::Value viewedLike(mlir::OpBuilder& b, mlir::Value value, mlir::Value base);

// The position in baseOf(value) of the element at `index`.
Size addressOf(mlir::Value value, llvm::ArrayRef<Size> index);

// Element i is at offset + sum(i[k] * strides[k]). An axis of extent 1 has stride 0.
struct Strided {
  Size offset;
  Shape strides;
};
// Null when the views cannot be described by strides.
std::optional<Strided> stridesOf(mlir::Value value);

// Whether `value` is all of its base, in the same order.
bool isDense(mlir::Value value);

// The axes of `value` from the widest step in memory to the narrowest, at typical sizes. Axes that
// do not move (broadcast, or of extent 1) keep their place, and are counted in `still`.
Axes memoryOrder(mlir::Value value, int* still = nullptr);

}  // namespace lockstep

#endif  // OPS_CORE_ADDRESSING_H_
