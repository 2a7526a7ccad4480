#include "ops/gelu.h"

#include <array>

#include "mlir/Dialect/Math/IR/Math.h"
#include "ops/core/scalars.h"
#include "ops/pointwise.h"

namespace lockstep {
namespace {

namespace math = mlir::math;
using mlir::Value;

// Of the normal distribution, at 0.
constexpr double kPeakDensity = kGeluLinear / 2;

class Formula : public Scalars {
 public:
  Formula(Emitter& e, Value like) : Scalars(e.builder(), e.location(), like.getType()), e_(e) {}

  Value times(Value a, Value b) { return combine(Reduction::Product, a, b); }
  Value times(Value a, double b) { return times(a, constant(b)); }
  Value fma(Value a, Value b, Value c) { return e_.make<math::FmaOp>(a, b, c); }
  // The highest power comes first.
  Value polynomial(llvm::ArrayRef<double> terms, Value x) {
    Value sum = constant(terms.front());
    for (const double term : terms.drop_front()) sum = fma(sum, x, constant(term));
    return sum;
  }
  // From (-1, 1) to (0, 1).
  Value gate(Value odd) { return polynomial({0.5, 0.5}, odd); }
  Value tanhOfCubic(Value x, Value square) {
    return e_.make<math::TanhOp>(times(x, polynomial({kGeluCubic, kGeluLinear}, square)));
  }

 private:
  Emitter& e_;
};

}  // namespace

Value emitGelu(Emitter& e, Value x) {
  Formula f(e, x);
  return f.times(x, f.gate(f.tanhOfCubic(x, f.times(x, x))));
}

Value emitGeluGradient(Emitter& e, Value g, Value x) {
  Formula f(e, x);
  const Value square = f.times(x, x);
  const Value odd = f.tanhOfCubic(x, square);
  // Where this is 0, the cubic that it would multiply may overflow.
  const Value spread = f.times(f.fma(f.negate(odd), odd, f.constant(1)), x);
  const Value rate = f.polynomial({3 * kGeluCubic / 2, kGeluLinear / 2}, square);
  return f.times(g, f.fma(spread, rate, f.gate(odd)));
}

Value emitErfGelu(Emitter& e, Value x) {
  Formula f(e, x);
  const Value scaled = f.times(x, kErfGeluScale);
  return f.times(x, f.gate(e.make<math::ErfOp>(scaled)));
}

// The slope at -a is the normal distribution's tail beyond a, less a times its density there, and
// the slope at a is what that leaves of 1. Both terms have the factor exp(-a^2 / 2), so no erf is
// needed. The largest error in float32 is 1.9e-7. PyTorch's is 1.2e-7 to 2.8e-7, by the layout.
Value emitErfGeluGradient(Emitter& e, Value g, Value x) {
  // The tail's other factor is t times this polynomial of t = 1 / (1 + kFall * a). It is fitted for
  // the least error in the tail, which is 5.4e-9 before rounding.
  constexpr double kFall = 0.275;
  constexpr std::array kTerms = {-0.114763916, 0.451605469,  -0.330341846,
                                 0.333395571,  0.0423312485, 0.117773473};
  Formula f(e, x);
  const Value one = f.constant(1);
  const Value a = f.abs(x);
  const Value t = f.divide(one, f.polynomial({kFall, 1}, a));
  const Value terms = f.polynomial(kTerms, t);
  const Value factor = f.fma(terms, t, f.times(a, -kPeakDensity));
  const Value below = f.times(e.make<math::ExpOp>(f.times(f.times(x, x), -0.5)), factor);
  const Value negative = f.less(x, f.constant(0));
  return f.times(g, f.select(negative, below, f.subtract(one, below)));
}

Tensor geluCurvature(const Tensor& x) {
  const Tensor odd = tanh(x * (x * x * kGeluCubic + kGeluLinear));
  const Tensor rate = x * x * (3 * kGeluCubic) + kGeluLinear;
  // It is multiplied in first, since what it would multiply may overflow where it is 0.
  const Tensor spread = 1 - odd * odd;
  return spread * (x * x * (6 * kGeluCubic) + kGeluLinear) - spread * odd * x * rate * rate;
}

Tensor erfGeluCurvature(const Tensor& x) { return exp(x * x * -0.5) * kPeakDensity * (2 - x * x); }

}  // namespace lockstep
