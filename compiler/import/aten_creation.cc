// New tensors: filled, counted, random, and copies of others.

#include <cmath>
#include <numbers>

#include "compiler/import/expression.h"
#include "compiler/import/op_table.h"
#include "ops/composites/arithmetic.h"
#include "ops/composites/axes.h"
#include "ops/generators.h"
#include "ops/indexing.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep::pt2 {
namespace {

// The size that is given, or else that of the first argument.
TensorType newType(Call& c) {
  if (!c.has("size")) return c.resultType(c.self().shape());
  const Shape shape = c.sizes("size");
  for (const Size& extent : shape) {
    c.context().require(lessEqual(0, extent), "the size of a new tensor cannot be negative");
  }
  return c.resultType(shape);
}

// For a result that takes the place of the first argument's values.
Tensor overwriting(Call& c, const Tensor& result) { return withZeroGradient(result, c.self()); }

Tensor filled(Call& c, llvm::StringRef value) {
  return broadcastTo(c.operand(value), newType(c).getShape());
}

// ------------------------------------------------------------------------------------- counting

Size countSteps(Context& context, const Object& start, const Object& end, const Object& step) {
  const std::optional<double> first = start.literal();
  const std::optional<double> last = end.literal();
  const std::optional<double> stride = step.literal();
  expect(stride != 0, "the step cannot be 0");
  if (first && last && stride) {
    const double count = std::ceil((*last - *first) / *stride);
    expect(count >= 0 && count < 0x1p62, "the range has no sensible length");
    return static_cast<int64_t>(count);
  }
  Object span = first == 0 ? end : applyOperator(context, "sub", {end, start});
  Object pace = step;
  if (stride && *stride < 0) {
    span = applyOperator(context, "neg", span);
    pace = applyOperator(context, "neg", step);
  }
  if (pace.literal() != 1) span = applyOperator(context, "truediv", {span, pace});
  return context.toSize(applyOperator(context, "ceil", span));
}

Tensor arange(Call& c) {
  Context& context = c.context();
  Builder& b = c.builder();
  const Object start = c.has("start") ? c["start"] : Size(0);
  const Object step = c.has("step") ? c["step"] : Size(1);
  const Size count = countSteps(context, start, c["end"], step);
  context.require(lessEqual(0, count), "arange cannot reach its end in the direction of its step");
  Tensor values = iota(b, count);
  if (start.literal() == 0 && step.literal() == 1) return cast(values, c.element());
  if (isFloat(c.element())) values = cast(values, b.getF64Type());
  const mlir::Type wide = values.element();
  return cast(values * context.toTensor(step, wide) + context.toTensor(start, wide), c.element());
}

// In float64, between ends of the type `element`. Each half counts from its own end, so that both
// are exact. Neither gets a gradient.
Tensor evenlySpaced(Call& c, mlir::Type element) {
  const mlir::Type wide = c.builder().getF64Type();
  const Size count = c.size("steps");
  const Tensor start = detach(cast(c.operandAs("start", element), wide));
  const Tensor end = detach(cast(c.operandAs("end", element), wide));
  const Tensor i = cast(iota(c.builder(), count), wide);
  const Tensor last = sizeLike(i, max(count - 1, 1));
  const Tensor step = (end - start) / last;
  return select(less(i * 2, last), start + step * i, end - step * (last - i));
}

Tensor eye(Call& c) {
  const Shape shape = {c.size("n"), c.size("m", c.size("n"))};
  return cast(equal(iota(c.builder(), shape, 0), iota(c.builder(), shape, 1)), c.element());
}

// --------------------------------------------------------------------------------------- random

// Positive, so that its logarithm is finite.
Tensor exponential(Context& context, TensorType type) {
  return -log(atLeast(context.uniform(type), 0x1p-60));
}

// By the Box-Muller transform.
Tensor gaussian(Context& context, TensorType type) {
  const Tensor radius = sqrt(log1p(-context.uniform(type)) * -2);
  return radius * cos(context.uniform(type) * (2 * std::numbers::pi));
}

Tensor normal(Call& c) {
  const Tensor mean = c.operand("mean", 0);
  const Tensor deviation = c.operand("std", 1);
  const TensorType type = c.has("size") || c.has("self")
                              ? newType(c)
                              : c.resultType(broadcastShape(mean.shape(), deviation.shape()));
  if (c.has("std") && c["std"].literal().value_or(-1) < 0) {
    c.context().check(lessEqual(0, deviation),
                      "normal was given a standard deviation that is negative or NaN; make it "
                      "positive, as exp or softplus does");
  }
  const Tensor drawn = detach(gaussian(c.context(), type) * deviation + mean);
  return c.withUnsureLayout(withZeroGradient(drawn, {c.optionalTensor("self"), mean, deviation}));
}

Tensor randomIntegers(Call& c) {
  Builder& b = c.builder();
  const Tensor low =
      c.has("low") ? c.operandAs("low", b.getI64Type()) : scalar(b, b.getI64Type(), 0);
  const Tensor span = cast(c.operandAs("high", b.getI64Type()) - low, b.getF64Type());
  constexpr llvm::StringLiteral kEmptyRange = "randint needs a `high` that is above its `low`";
  if (c["low"].tensor || c["high"].tensor) {
    c.context().check(less(0, span), kEmptyRange);
  } else {
    c.context().require(less(c.size("low", 0), c.size("high")), kEmptyRange);
  }
  const Tensor uniform = c.context().uniform(newType(c).with(b.getF64Type()));
  return cast(cast(uniform * span, b.getI64Type()) + low, c.element());
}

Tensor bernoulli(Call& c, const Object& probability) {
  const mlir::Type type = c.builder().getF32Type();
  const Tensor uniform = c.context().uniform(c.self().type().with(type));
  if (const double fixed = probability.literal().value_or(-1); !(fixed >= 0 && fixed <= 1)) {
    const Tensor p =
        probability.tensor ? probability.tensor : c.context().toTensor(probability, type);
    c.context().check(lessEqual(0, p) & lessEqual(p, 1),
                      "bernoulli was given a probability outside [0, 1]; clamp it, or take the "
                      "sigmoid of a logit");
  }
  const Tensor drawn = cast(less(uniform, c.context().toTensor(probability, type)), c.element());
  return withZeroGradient(drawn, {c.self(), probability.tensor});
}

// Each category waits an exponential time over its weight, and the first to arrive is drawn.
Tensor multinomial(Call& c) {
  Tensor weights = detach(c.self());
  const Size count = c.size("num_samples");
  const bool replacement = c.flag("replacement");
  const Tensor valid = reduce(lessEqual(0, weights) & isFinite(weights), Reduction::Min, -1);
  c.context().check(valid & reduce(less(0, weights), Reduction::Max, -1),
                    "multinomial was given weights that are negative, not finite or all 0; pass "
                    "probabilities, as softmax gives");
  c.context().require(lessEqual(1, count), "multinomial must draw at least one sample");
  if (replacement) {
    weights =
        broadcast(weights, shapeWith(weights, -1, {count, weights.dim(-1)}), weights.rank() - 1);
  }
  const Tensor speeds = weights / exponential(c.context(), weights.type());
  if (replacement) return firstExtreme(speeds, Reduction::Max, -1).index;
  return slice(argsort(speeds, -1, /*descending=*/true), -1, 0, count);
}

// --------------------------------------------------------------------------------------- copies

// PyTorch returns the tensor itself unless its type or its layout has to change.
Tensor convert(Call& c) {
  const Tensor x = cast(c.self(), c.element());
  const bool relaid = c.selfMeta().strides != c.resultMeta().strides;
  if (!c.isArgument(x)) return x;
  if (c.flag("copy")) return copy(x);
  return relaid ? c.copiedIfNeeded(x) : x;
}

Tensor assignFrom(Call& c) {
  Tensor source = c.operand("src");
  while (source.rank() > c.self().rank()) source = squeeze(source, 0);
  return overwriting(c, broadcastTo(source, c.self().shape()));
}

}  // namespace

void addCreationRules(OpTable& table) {
  // Memory that PyTorch leaves undefined is zeros here.
  table.add(
      "zeros zeros_like new_zeros empty.memory_format empty_like new_empty empty_strided "
      "new_empty_strided empty_permuted",
      [](Call& c) { return constant(c.builder(), newType(c), 0); });
  table.add("ones ones_like new_ones",
            [](Call& c) { return constant(c.builder(), newType(c), 1); });
  table.add("full full_like new_full", [](Call& c) { return filled(c, "fill_value"); });
  table.add("zero", [](Call& c) { return overwriting(c, fullLike(c.self(), 0)); });
  table.add("fill.Scalar fill.Tensor", [](Call& c) { return overwriting(c, filled(c, "value")); });
  table.add("scalar_tensor", [](Call& c) { return c.first(); });

  table.add("arange arange.start arange.start_step", arange);
  table.add("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor",
            [](Call& c) { return cast(evenlySpaced(c, c.element()), c.element()); });
  table.add("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor",
            [](Call& c) {
              return cast(pow(c.real("base", 10), evenlySpaced(c, c.builder().getF64Type())),
                          c.element());
            });
  table.add("eye eye.m", eye);

  table.add("rand rand_like", [](Call& c) { return c.context().uniform(newType(c)); });
  table.add("uniform", [](Call& c) {
    const double from = c.real("from", 0);
    return overwriting(c, c.context().uniform(newType(c)) * (c.real("to", 1) - from) + from);
  });
  table.add("randn randn_like", [](Call& c) { return gaussian(c.context(), newType(c)); });
  table.add(
      "normal_ normal_functional normal.float_float normal.Tensor_float normal.float_Tensor "
      "normal.Tensor_Tensor",
      normal);
  table.add("exponential", [](Call& c) {
    return overwriting(c, exponential(c.context(), newType(c)) / c.real("lambd", 1));
  });
  table.add("randint randint.low randint_like randint_like.low_dtype", randomIntegers);
  table.add("bernoulli", [](Call& c) { return bernoulli(c, c.self()); });
  table.add("bernoulli.p bernoulli.Tensor bernoulli_.float",
            [](Call& c) { return bernoulli(c, c.has("p") ? c["p"] : Object::ofReal(0.5)); });
  table.add("multinomial", multinomial);
  table.add("randperm", [](Call& c) {
    const Tensor keys = c.context().uniform(checkedType(c.builder().getF64Type(), c.size("n")));
    return cast(argsort(keys, 0, /*descending=*/false), c.element());
  });

  table.add("clone _to_copy lift_fresh_copy", [](Call& c) { return c.first(); });
  table.add("contiguous to.dtype to.dtype_layout to.device to.other type_as", convert,
            Memory::SelfOrFresh);
  table.add(
      "lift_fresh positive resolve_conj resolve_neg conj conj_physical real",
      [](Call& c) { return c.self(); }, Memory::SelfOrFresh);
  table.add("copy", assignFrom);
}

}  // namespace lockstep::pt2
