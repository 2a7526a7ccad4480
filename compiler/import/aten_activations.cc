// Activations, softmax and dropout.

#include <cmath>
#include <numbers>

#include "compiler/import/arithmetic.h"
#include "compiler/import/axes.h"
#include "compiler/import/op_table.h"
#include "ops/generators.h"
#include "ops/normalization.h"
#include "ops/program.h"
#include "ops/views.h"

namespace lockstep::pt2 {
namespace {

// From Klambauer and others, "Self-Normalizing Neural Networks", 2017.
constexpr double kSeluAlpha = 1.6732632423543772;
constexpr double kSeluScale = 1.0507009873554805;

// ---------------------------------------------------------------------------------- activations

// Unlike `clamp`, it passes no gradient at its bounds.
Tensor hardTanh(const Tensor& x, double lower, double upper) {
  return select(lessEqual(x, lower), lower, select(lessEqual(upper, x), upper, x));
}

Tensor hardSigmoid(const Tensor& x) { return hardTanh(x + 3, 0, 6) / 6; }

Tensor leaky(const Tensor& x, const Operand& slope) { return select(less(0, x), x, x * slope); }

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

Tensor gelu(Call& c) {
  const Tensor x = c.self();
  if (c.text("approximate") != "tanh") return x * 0.5 * (erf(x * std::sqrt(0.5)) + 1);
  return x * 0.5 * (tanh((x + x * x * x * 0.044715) * std::sqrt(2 / std::numbers::pi)) + 1);
}

Tensor glu(Call& c) {
  const Tensor x = c.self();
  const int64_t axis = c.integer("dim", -1);
  const Size half = floorDiv(x.dim(axis), 2);
  c.context().require(equal(x.dim(axis), half * 2), "glu needs an axis of even length");
  return slice(x, axis, 0, half) * sigmoid(slice(x, axis, half, half));
}

Tensor prelu(Call& c) {
  const Tensor x = c.self();
  const Tensor slopes = c.tensor("weight");
  return leaky(x, x.rank() < 2 ? reshape(slopes, {}) : alongAxis(slopes, x, 1));
}

Tensor randomLeaky(Call& c) {
  const Tensor x = c.self();
  const double lower = c.real("lower", 1.0 / 8);
  const double upper = c.real("upper", 1.0 / 3);
  const Tensor average = leaky(x, (lower + upper) / 2);
  if (!c.flag("training")) return average;
  return ifTraining(leaky(x, c.context().uniform(x.type()) * (upper - lower) + lower), average);
}

void addSoftmax(OpTable& table, llvm::StringRef names, Tensor (*function)(const Tensor&, int64_t)) {
  table.add(names, [function](Call& c) {
    return function(cast(c.selfWithAxis(), c.element()), c.integer("dim"));
  });
}

// -------------------------------------------------------------------------------------- dropout

double dropRate(Call& c) {
  const double p = c.real("p");
  expect(p >= 0 && p <= 1, "the probability must lie between 0 and 1");
  return c.flag("train", true) ? p : 0;
}

// Whether to keep each element, or with `channels` each channel of each row.
Tensor keptPlaces(Call& c, bool channels) {
  Shape shape(c.self().shape());
  for (size_t axis = 2; channels && axis < shape.size(); ++axis) shape[axis] = 1;
  return lessEqual(dropRate(c), c.context().uniform(c.self().type().with(shape)));
}

Tensor scaleKept(Call& c, const Tensor& kept) {
  const double p = dropRate(c);
  return ifTraining(p < 1 ? select(kept, c.self() * (1 / (1 - p)), 0) : c.self() * 0, c.self());
}

// Drops to SELU's lower limit, then restores the mean and the variance.
Tensor alphaDropout(Call& c, bool channels) {
  const double p = dropRate(c);
  if (p == 0) return c.self();
  const double limit = kSeluAlpha * kSeluScale;
  const double scale = p < 1 ? 1 / std::sqrt((limit * limit * p + 1) * (1 - p)) : 0;
  return ifTraining((select(keptPlaces(c, channels), c.self(), -limit) + limit * p) * scale,
                    c.self());
}

}  // namespace

void addActivationRules(OpTable& table) {
  table.add("relu", [](Call& c) { return relu(c.self()); });
  table.add("relu6", [](Call& c) { return hardTanh(c.self(), 0, 6); });
  table.add("hardtanh", [](Call& c) {
    return hardTanh(c.self(), c.real("min_val", -1), c.real("max_val", 1));
  });
  table.add("hardsigmoid", [](Call& c) { return hardSigmoid(c.self()); });
  table.add("hardswish", [](Call& c) { return c.self() * hardSigmoid(c.self()); });
  table.add("leaky_relu",
            [](Call& c) { return leaky(c.self(), c.operand("negative_slope", 0.01)); });
  table.add("prelu", prelu);
  table.add("_prelu_kernel", [](Call& c) { return leaky(c.self(), c.tensor("weight")); });
  table.add("rrelu", randomLeaky);
  table.add("elu", [](Call& c) {
    return elu(c.self(), c.real("alpha", 1), c.real("scale", 1), c.real("input_scale", 1));
  });
  table.add("selu", [](Call& c) { return elu(c.self(), kSeluAlpha, kSeluScale, 1); });
  table.add("celu",
            [](Call& c) { return elu(c.self(), c.real("alpha", 1), 1, 1 / c.real("alpha", 1)); });
  table.add("gelu", gelu);
  table.add("silu", [](Call& c) { return c.self() * sigmoid(c.self()); });
  table.add("mish", [](Call& c) { return c.self() * tanh(softplus(c.self(), 1, 20)); });
  table.add("softplus",
            [](Call& c) { return softplus(c.self(), c.real("beta", 1), c.real("threshold", 20)); });
  table.add("log_sigmoid", [](Call& c) { return logSigmoid(c.self()); });
  table.add("glu", glu);
  table.add("threshold", [](Call& c) {
    return select(lessEqual(c.self(), c.operand("threshold")), c.operand("value"), c.self());
  });
  table.add("hardshrink", [](Call& c) {
    return select(lessEqual(abs(c.self()), c.real("lambd", 0.5)), 0, c.self());
  });
  table.add("softshrink", [](Call& c) {
    const double width = c.real("lambd", 0.5);
    return select(lessEqual(abs(c.self()), width), 0, c.self() - detach(copysign(width, c.self())));
  });

  addSoftmax(table, "softmax.int _softmax special_softmax", softmax);
  addSoftmax(table, "log_softmax.int _log_softmax special_log_softmax", logSoftmax);
  addSoftmax(table, "_safe_softmax", maskedSoftmax);

  const Memory selfOrFresh = Memory::SelfOrFresh;
  table.add(
      "dropout", [](Call& c) { return dropout(c.context(), c.self(), dropRate(c)); }, selfOrFresh);
  table.add(
      "feature_dropout",
      [](Call& c) { return dropRate(c) == 0 ? c.self() : scaleKept(c, keptPlaces(c, true)); },
      selfOrFresh);
  table.add("alpha_dropout", [](Call& c) { return alphaDropout(c, false); }, selfOrFresh);
  table.add("feature_alpha_dropout", [](Call& c) { return alphaDropout(c, true); }, selfOrFresh);
  table.add("native_dropout", [](Call& c) {
    const Tensor kept = keptPlaces(c, false);
    return Tensors{scaleKept(c, kept), ifTraining(kept, fullLike(kept, 1))};
  });
}

}  // namespace lockstep::pt2
