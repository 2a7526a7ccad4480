// Tensors that come from nothing; see generators.td.

#ifndef OPS_GENERATORS_H_
#define OPS_GENERATORS_H_

#include <optional>

#include "ops/core/builder.h"

namespace lockstep {

void addGeneratorOps(GraphDialect& dialect);

// `value` converted to the element type, as PyTorch would.
mlir::TypedAttr numberAttr(mlir::Type element, double value);
bool isNumber(mlir::TypedAttr attribute, mlir::Type element);

Tensor constant(Builder& b, TensorType type, double value);
inline Tensor scalar(Builder& b, mlir::Type element, double value) {
  return constant(b, TensorType::of(element, {}), value);
}
inline Tensor fullLike(const Tensor& x, double value) {
  return constant(x.builder(), x.type(), value);
}
// What `reduction` gives for no elements.
Tensor identityOf(Builder& b, TensorType type, Reduction reduction);
// Exact for every int64.
Tensor sizeValue(Builder& b, TensorType type, const Size& value);
inline Tensor sizeLike(const Tensor& x, const Size& value) {
  return sizeValue(x.builder(), x.type(), value);
}
// Each element's index along `axis`, as int64.
Tensor iota(Builder& b, llvm::ArrayRef<Size> shape, int64_t axis = 0);

// Whether `x` is 0, 1, 2, ... in row-major order by construction.
bool isIota(const Tensor& x);
// The number that `x` has everywhere, if it is a constant that a double holds exactly.
std::optional<double> constantValue(const Tensor& x);
// The size that `x` has everywhere, if it comes from sizeValue and is not a constant.
std::optional<Size> symbolicValue(const Tensor& x);
// If `x` has one value everywhere by construction, the same value in another shape. Otherwise null.
Tensor uniformAs(const Tensor& x, llvm::ArrayRef<Size> shape);

}  // namespace lockstep

#endif  // OPS_GENERATORS_H_
