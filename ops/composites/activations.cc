#include "ops/composites/activations.h"

#include <cmath>
#include <numbers>
#include "ops/composites/arithmetic.h"
#include "ops/program.h"
#include "ops/views.h"

namespace lockstep {
namespace {

// From Klambauer and others, "Self-Normalizing Neural Networks", 2017.
constexpr double kSeluAlpha = 1.6732632423543772;
constexpr double kSeluScale = 1.0507009873554805;

}  // namespace

Tensor hardTanh(const Tensor& x, double lower, double upper) {
  return select(lessEqual(x, lower), lower, select(lessEqual(upper, x), upper, x));
}

Tensor hardSigmoid(const Tensor& x) { return hardTanh(x + 3, 0, 6) / 6; }

Tensor leakyRelu(const Tensor& x, const Operand& slope) { return select(less(0, x), x, x * slope); }

Tensor elu(const Tensor& x, double alpha, double scale, double inputScale) {
  const Tensor curved = lessEqual(x, 0);
  return withSlopes(
      select(curved, expm1(x * inputScale) * (alpha * scale), x * scale),
      {{x, select(curved, exp(x * inputScale) * (alpha * scale * inputScale), scale)}});
}

Tensor softplus(const Tensor& x, double beta, double threshold) {
  const Tensor linear = less(threshold, x * beta);
  return select(linear, x, log1p(exp(select(linear, 0, x * beta))) / beta);
}

Tensor selu(const Tensor& x) { return elu(x, kSeluAlpha, kSeluScale, 1); }

Tensor gelu(const Tensor& x, bool approximate) {
  if (!approximate) return x * 0.5 * (erf(x * std::sqrt(0.5)) + 1);
  return x * 0.5 * (tanh((x + x * x * x * 0.044715) * std::sqrt(2 / std::numbers::pi)) + 1);
}

Tensor softShrink(const Tensor& x, double width) {
  return select(lessEqual(abs(x), width), 0, x - detach(copysign(width, x)));
}

Tensor dropoutMask(const Tensor& x, double p, bool channels, Uniform uniform) {
  Shape shape(x.shape());
  for (size_t axis = 2; channels && axis < shape.size(); ++axis) shape[axis] = 1;
  return lessEqual(p, uniform(x.type().with(shape)));
}

Tensor maskedDropout(const Tensor& x, const Tensor& kept, double p) {
  return ifTraining(p < 1 ? select(kept, x * (1 / (1 - p)), 0) : x * 0, x);
}

Tensor dropout(const Tensor& x, double p, Uniform uniform) {
  if (p == 0) return x;
  return maskedDropout(x, p < 1 ? dropoutMask(x, p, false, uniform) : Tensor(), p);
}

Tensor alphaDropout(const Tensor& x, const Tensor& kept, double p) {
  const double limit = kSeluAlpha * kSeluScale;
  const double scale = p < 1 ? 1 / std::sqrt((limit * limit * p + 1) * (1 - p)) : 0;
  return ifTraining((select(kept, x, -limit) + limit * p) * scale, x);
}

}  // namespace lockstep
