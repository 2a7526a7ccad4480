// Fake quantisation: floats rounded to a grid of integer levels, with the gradient passed straight
// through the rounding wherever the level is in range.

#include "compiler/import/op_table.h"
#include "ops/composites/arithmetic.h"
#include "ops/composites/axes.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep::pt2 {
namespace {

Tensor clampLevel(Call& c, const Tensor& level) {
  return atMost(atLeast(level, c.real("quant_min")), c.real("quant_max"));
}

// A scale or a zero point, shaped to broadcast against the first argument.
Tensor gridParameter(Call& c, llvm::StringRef name, std::optional<int64_t> axis) {
  return axis ? alongAxis(c.operand(name), c.self(), *axis) : reshape(c.operand(name), {});
}

std::optional<int64_t> channelAxis(Call& c) {
  return c.has("axis") ? std::optional(c.integer("axis")) : std::nullopt;
}

// The values, and which of them were in range. `fractional` says that the zero point may be.
Tensors roundToGrid(Call& c, const Tensor& scale, const Tensor& zero, bool fractional = false) {
  const Tensor scaled = c.self() * (1 / scale);
  const Tensor level = fractional ? round(scaled + zero) : round(scaled) + zero;
  const Tensor clamped = clampLevel(c, level);
  const Tensor inside = equal(level, clamped);
  return {straightThrough((clamped - zero) * scale, select(inside, c.self(), 0)), inside};
}

Tensors fixedGrid(Call& c) {
  const bool fractional = c["zero_point"].isTensor() && isFloat(c.tensor("zero_point").element());
  if (c.has("axis") && !fractional) {
    const Tensor zero = c.operand("zero_point");
    c.context().check(equal(clampLevel(c, zero), zero),
                      "a zero point of fake quantisation must lie between quant_min and quant_max");
  }
  return roundToGrid(c, gridParameter(c, "scale", channelAxis(c)),
                     gridParameter(c, "zero_point", channelAxis(c)), fractional);
}

// The grid's gradients are those of Esser and others, "Learned Step Size Quantization", 2020.
Tensor learnedGrid(Call& c) {
  const Tensor scale = gridParameter(c, "scale", channelAxis(c));
  const Tensor zero = gridParameter(c, "zero_point", channelAxis(c));
  const Tensors rounded = roundToGrid(c, scale, clampLevel(c, round(zero)));
  const Tensor& value = rounded[0];
  const Tensor& inside = rounded[1];
  const Tensor byScale = detach((value - select(inside, c.self(), 0)) / scale);
  const Tensor grid = scale * byScale - select(inside, 0, zero * detach(scale));
  return straightThrough(value, value + grid * c.real("grad_factor", 1));
}

// The scale and the zero point, in float64, of a grid that covers 0 and [low, high].
Tensors chooseGrid(Call& c, Tensor low, Tensor high) {
  constexpr double kLeastScale = 6.1e-5F;
  const double least = c.real("quant_min");
  const double most = c.real("quant_max");
  low = atMost(cast(low, c.builder().getF64Type()), 0);
  high = atLeast(cast(high, c.builder().getF64Type()), 0);
  const Tensor centred = less(low, 0) & less(0, high) & (c.flag("symmetric_quant") ? 1 : 0);
  const double half = std::floor((most - least) / 2);
  const Tensor reach = maximum(low / -(half + 1), high / half);
  const Tensor span = select(centred, reach * (2 * half + 1), high - low);
  const Tensor natural = select(equal(span, 0), 0.1, span / (most - least));
  const Tensor zero = select(centred, least + half + 1, round(least - low / natural));
  return {atLeast(natural, kLeastScale), clampLevel(c, zero)};
}

// PyTorch's observer and quantiser in one. Two switches in buffers turn each on.
Tensors observedGrid(Call& c) {
  Context& context = c.context();
  const Tensor x = c.self();
  const std::optional<int64_t> axis =
      c.flag("per_row_fake_quant") ? std::optional(x.axis(c.integer("ch_axis"))) : std::nullopt;
  Axes others = allAxes(x);
  if (axis) llvm::erase(others, *axis);
  supportOnly(c.tensor("running_min").elements() == (axis ? x.dim(*axis) : 1),
              "with statistics that have no shape yet (run one batch before exporting)");
  auto isOn = [&](llvm::StringRef name) { return notEqual(reshape(c.tensor(name), {}), 0); };
  auto store = [&](llvm::StringRef name, llvm::StringRef when, const Tensor& value) {
    const Tensor state = c.tensor(name);
    context.write(state,
                  select(isOn(when), reshape(cast(value, state.element()), state.shape()), state));
  };

  const Tensor unseen = isInfinite(c.tensor("running_min")) | isInfinite(c.tensor("running_max"));
  for (const auto& [name, extreme] :
       {std::pair("running_min", Reduction::Min), std::pair("running_max", Reduction::Max)}) {
    const Tensor old = c.tensor(name);
    const Tensor seen = reshape(reduce(detach(x), extreme, others), old.shape());
    store(name, "observer_on",
          select(unseen, seen, old + (seen - old) * c.real("averaging_const")));
  }
  const Tensors grid = chooseGrid(c, c.tensor("running_min"), c.tensor("running_max"));
  store("scale", "fake_quant_on", grid[0]);
  store("zero_point", "fake_quant_on", grid[1]);

  const Tensors rounded =
      roundToGrid(c, gridParameter(c, "scale", axis), gridParameter(c, "zero_point", axis));
  return {select(isOn("fake_quant_on"), rounded[0], x), rounded[1] | ~isOn("fake_quant_on")};
}

}  // namespace

void addQuantizationRules(OpTable& table) {
  table.add(
      "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams "
      "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine "
      "fake_quantize_per_channel_affine_cachemask",
      fixedGrid);
  table.add(
      "_fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine",
      learnedGrid);
  table.add("fused_moving_avg_obs_fake_quant _fused_moving_avg_obs_fq_helper", observedGrid);
}

}  // namespace lockstep::pt2
