// Ops that work on each element alone; see pointwise.td.
//
// Operands broadcast as in NumPy. They must have the same element type: nothing is promoted. A
// plain number takes the other operand's type.

#ifndef OPS_POINTWISE_H_
#define OPS_POINTWISE_H_

#include "ops/core/builder.h"

namespace lockstep {

void addPointwiseOps(GraphDialect& dialect);

// A Tensor or a number. At least one operand of each function is a Tensor.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(const Tensor& tensor) : tensor(tensor) {}
  Operand(double number) : number(number) {}
  // NOLINTEND(google-explicit-constructor)
  Tensor tensor;
  double number = 0;
};

Tensor operator-(const Tensor& x);
Tensor abs(const Tensor& x);
Tensor sign(const Tensor& x);  // 0 for a NaN
Tensor relu(const Tensor& x);

// Of floats.
Tensor sigmoid(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tan(const Tensor& x);
Tensor asin(const Tensor& x);
Tensor acos(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor asinh(const Tensor& x);
Tensor acosh(const Tensor& x);
Tensor erf(const Tensor& x);
Tensor erfc(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
Tensor round(const Tensor& x);  // halves go to the even neighbour
Tensor trunc(const Tensor& x);
Tensor pow(const Operand& x, const Operand& y);  // calls libm for each element
Tensor atan2(const Operand& x, const Operand& y);
Tensor copysign(const Operand& x, const Operand& y);

Tensor operator+(const Operand& x, const Operand& y);  // of booleans, "or"
Tensor operator-(const Operand& x, const Operand& y);
Tensor operator*(const Operand& x, const Operand& y);
// As in C, so integers round towards zero; an integer divisor of 0 gives 0.
Tensor operator/(const Operand& x, const Operand& y);
Tensor operator%(const Operand& x, const Operand& y);
// A NaN wins, and a tie halves the gradient.
Tensor maximum(const Operand& x, const Operand& y);
Tensor minimum(const Operand& x, const Operand& y);

// Of integers and booleans.
Tensor operator&(const Operand& x, const Operand& y);
Tensor operator|(const Operand& x, const Operand& y);
Tensor operator^(const Operand& x, const Operand& y);
Tensor operator~(const Tensor& x);
Tensor shiftLeft(const Operand& x, const Operand& y);
Tensor shiftRight(const Operand& x, const Operand& y);

Tensor equal(const Operand& x, const Operand& y);
Tensor notEqual(const Operand& x, const Operand& y);
Tensor less(const Operand& x, const Operand& y);
Tensor lessEqual(const Operand& x, const Operand& y);
inline Tensor isNan(const Tensor& x) { return notEqual(x, x); }

Tensor isFinite(const Tensor& x);

Tensor select(const Tensor& condition, const Operand& chosen, const Operand& otherwise);
// Returns `x` itself if it already has that type.
Tensor cast(const Tensor& x, mlir::Type element);

// `x`, an int64 tensor; the step fails unless every element is in [lower, upper). `what` names an
// element in the message, such as "label". A `message` takes the place of that one.
Tensor checked(const Tensor& x, const Size& lower, const Size& upper, llvm::StringRef what,
               llvm::StringRef message = {});

// Floats in [0, 1) that depend only on the run's seed, the step, `stream` and each element's place
// in the whole batch. Give every use its own stream. In loops, `trips` has the number of each one's
// trip, as an int64 scalar.
Tensor randomUniform(Builder& b, TensorType type, int64_t stream,
                     llvm::ArrayRef<Tensor> trips = {});
// The key from which float32 `x` was drawn, if it is such a tensor. Otherwise null.
Tensor keyOfUniform(const Tensor& x);
// For each of `rows` runs of `length` draws from that key, the key whose first draws they are.
Tensor randomStreams(const Tensor& key, const Size& rows, const Size& length);
// The keys whose first draws are those that `keys` give after so many.
Tensor afterDraws(const Tensor& keys, const Size& draws);

// x * slope, as a function of `x` alone; see ls.sloped.
Tensor sloped(const Tensor& x, const Tensor& slope);

}  // namespace lockstep

#endif  // OPS_POINTWISE_H_
