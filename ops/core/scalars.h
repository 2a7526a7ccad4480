// Scalar arithmetic that picks the float, signed or unsigned instruction by element type.

#ifndef OPS_CORE_SCALARS_H_
#define OPS_CORE_SCALARS_H_

#include "mlir/IR/Builders.h"
#include "ops/core/dialect.h"

namespace lockstep {

// The arith dialect's integers have no sign. A half-precision number is carried as its bits.
mlir::Type scalarType(mlir::Type element);

class Scalars {
 public:
  using Value = mlir::Value;

  // Operands hold `element`s. They may be vectors.
  Scalars(mlir::OpBuilder& builder, mlir::Location location, mlir::Type element)
      : builder_(builder), location_(location), element_(element) {}

  Value constant(double value);
  Value integer(int64_t value);
  // What `reduction` gives for no elements.
  Value identity(Reduction reduction);
  // As in PyTorch, a NaN wins, and booleans add as "or".
  Value combine(Reduction reduction, Value a, Value b);

  Value subtract(Value a, Value b);
  // For integers both round towards zero, and give 0 for a divisor of 0.
  Value divide(Value a, Value b);
  Value remainder(Value a, Value b);
  Value shiftLeft(Value a, Value b);
  Value shiftRight(Value a, Value b);
  Value negate(Value a);
  Value abs(Value a);

  Value equal(Value a, Value b);
  Value notEqual(Value a, Value b);
  Value less(Value a, Value b);
  Value lessEqual(Value a, Value b);
  Value select(Value condition, Value a, Value b);
  Value cast(Value a, mlir::Type to);

 private:
  template <typename Op, typename... Arguments>
  Value make(Arguments... arguments);
  template <typename FloatOp, typename SignedOp, typename UnsignedOp = SignedOp>
  Value pick(Value a, Value b);
  Value harmlessDivisor(Value b);
  Value shiftsAllOut(Value b);

  mlir::OpBuilder& builder_;
  mlir::Location location_;
  mlir::Type element_;
};

}  // namespace lockstep

#endif  // OPS_CORE_SCALARS_H_
