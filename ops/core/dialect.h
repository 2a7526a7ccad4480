// The graph dialect, its tensor type and its attributes.

#ifndef OPS_CORE_DIALECT_H_
#define OPS_CORE_DIALECT_H_

#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/Value.h"
#include "ops/core/placement.h"
#include "ops/size/condition.h"
#include "ops/size/size.h"

namespace lockstep {

using Axes = llvm::SmallVector<int64_t, 4>;

inline llvm::hash_code hash_value(const Shape& shape) { return llvm::hash_combine_range(shape); }

// Elements are f32, f64, f16, bf16, i64, i32, i16, i8, ui8 or i1. A boolean takes a byte.
bool isElementType(mlir::Type type);
inline int64_t byteWidth(mlir::Type element) { return (element.getIntOrFloatBitWidth() + 7) / 8; }
inline bool isFloat(mlir::Type element) { return llvm::isa<mlir::FloatType>(element); }
// An op computes on half-precision numbers as float32, and rounds its result once.
inline bool isHalf(mlir::Type element) { return element.isF16() || element.isBF16(); }
inline bool isBool(mlir::Type element) { return element.isInteger(1); }
inline bool isUnsigned(mlir::Type element) {
  return isBool(element) || element.isUnsignedInteger();
}

}  // namespace lockstep

#include "ops/core/dialect.h.inc"
#define GET_TYPEDEF_CLASSES
#include "ops/core/types.h.inc"
#define GET_ATTRDEF_CLASSES
#include "ops/core/attributes.h.inc"

namespace lockstep {

inline TensorType typeOf(mlir::Value value) { return llvm::cast<TensorType>(value.getType()); }

// Passes every Size in the result types and attributes of `root`, and of the ops in it, through
// `change`.
void rewriteSizes(mlir::Operation* root, llvm::function_ref<Size(const Size&)> change);
// Visits the same Sizes.
void forEachSize(mlir::Operation* root, llvm::function_ref<void(const Size&)> visit);

}  // namespace lockstep

#endif  // OPS_CORE_DIALECT_H_
