// Normalisation, attention and recurrent layers.

#include "compiler/import/arithmetic.h"
#include "compiler/import/axes.h"
#include "compiler/import/op_table.h"
#include "ops/attention.h"
#include "ops/contractions.h"
#include "ops/generators.h"
#include "ops/normalization.h"
#include "ops/padding.h"
#include "ops/program.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep::pt2 {
namespace {

using llvm::StringRef;

// -------------------------------------------------------------------------------- normalisation

// The weight and the bias apply to the last axes.
Tensor affine(Call& c, Tensor x) {
  if (c.has("weight")) x = x * c.operand("weight");
  return c.has("bias") ? x + c.operand("bias") : x;
}

Tensor byRunningStatistics(Call& c, const Tensor& channelsLast) {
  return (channelsLast - detach(c.operand("running_mean"))) *
         rsqrt(detach(c.operand("running_var")) + c.real("eps"));
}

// torch.nn.functional rejects statistics of one value, here counted over the whole batch. The ops
// under it accept them, and an example of one value shows that the model calls those.
void requireSeveralValues(Call& c, const Tensor& x, llvm::ArrayRef<int64_t> axes,
                          StringRef reason) {
  if (c.context().hint(extentOf(x, axes)) == 1) return;
  std::vector<Condition> longer;
  for (const int64_t axis : axes) longer.push_back(notEqual(x.dim(axis), 1));
  // In evaluation, running statistics take the place of the batch's.
  if (c.has("running_mean")) {
    c.context().requireInTraining(anyOf(longer), reason);
  } else {
    c.context().require(anyOf(longer), reason);
  }
}

// The running mean and variance after this step. The variance of a single element counts as 0.
Tensors movedStatistics(Call& c, const Tensor& mean, const Tensor& variance, const Size& count) {
  const Tensor momentum = c.operand("momentum");
  auto move = [&](StringRef name, const Tensor& seen) {
    const Tensor old = c.operand(name);
    return ifTraining(detach(old * (1 - momentum) + seen * momentum), old);
  };
  const Tensor unbiased =
      variance * sizeLike(variance, count) / sizeLike(variance, max(count - 1, 1));
  return {move("running_mean", mean), move("running_var", unbiased)};
}

void storeStatistics(Call& c, const Tensors& moved) {
  c.context().write(c.tensor("running_mean"), moved[0]);
  c.context().write(c.tensor("running_var"), moved[1]);
}

// The result, the batch's mean and inverse deviation, and for the `functional` form the new running
// statistics.
Tensors batchNorm(Call& c, bool functional) {
  if (c.self().elements() == 0) {
    return {withZeroGradient(c.self(), {c.optionalTensor("weight"), c.optionalTensor("bias")})};
  }
  const Tensor x = moveAxis(c.self(), 1, -1);
  const bool tracked = c.has("running_mean");
  auto finish = [&](const Tensor& y) { return c.withUnsureLayout(moveAxis(affine(c, y), -1, 1)); };
  if (!c.flag("training")) {
    const Tensor none = constant(c.builder(), c.resultType(Size(0)), 0);
    return {finish(byRunningStatistics(c, x)), none, none, c.tensor("running_mean"),
            c.tensor("running_var")};
  }
  const Axes axes = axisRange(0, x.rank() - 1);
  requireSeveralValues(c, x, axes,
                       "batch norm needs more than one value for each channel in training; use a "
                       "larger batch, or drop a last batch of one row");
  const Normalized batch = normalize(x, axes, c.real("eps"));
  const Tensor y = tracked ? ifTraining(batch.value, byRunningStatistics(c, x)) : batch.value;
  Tensors results = {finish(y), batch.mean, rsqrt(batch.variance + c.real("eps"))};
  if (tracked) {
    const Tensors moved = movedStatistics(c, batch.mean, batch.variance, extentOf(x, axes));
    functional ? results.append(moved) : storeStatistics(c, moved);
  }
  return results;
}

Tensor instanceNorm(Call& c) {
  const Tensor x = moveAxis(c.self(), 1, -1);
  if (!c.flag("use_input_stats")) return moveAxis(affine(c, byRunningStatistics(c, x)), -1, 1);
  const Axes axes = axisRange(1, x.rank() - 1);
  requireSeveralValues(c, x, axes,
                       "instance norm needs more than one value for each channel of a row; use "
                       "larger inputs");
  const Normalized own = normalize(x, axes, c.real("eps"));
  Tensor y = own.value;
  if (c.has("running_mean")) {
    y = ifTraining(y, byRunningStatistics(c, x));
    storeStatistics(
        c, movedStatistics(c, mean(own.mean, 0), mean(own.variance, 0), extentOf(x, axes)));
  }
  return moveAxis(affine(c, y), -1, 1);
}

Axes normalizedAxes(Call& c) { return axisRange(-std::ssize(c["normalized_shape"].items), 0); }

Tensors layerNorm(Call& c) {
  const Tensor x = c.self();
  const Axes axes = normalizedAxes(c);
  const double epsilon = c.real("eps", 1e-5);
  const Normalized y = normalize(x, axes, epsilon);
  return {affine(c, y.value), keepAxes(y.mean, x, axes),
          keepAxes(rsqrt(y.variance + epsilon), x, axes)};
}

Tensors groupNorm(Call& c) {
  const Tensor x = moveAxis(c.self(), 1, -1);
  const int64_t groups = c.integer(c.has("group") ? "group" : "num_groups");
  const Tensor grouped = unflatten(x, -1, {groups, floorDiv(x.dim(-1), groups)});
  Axes axes = axisRange(1, x.rank() - 1);
  axes.push_back(x.rank());
  Axes withRows = axes;
  withRows.push_back(0);
  requireSeveralValues(c, grouped, withRows,
                       "group norm needs more than one value for each group; use a larger batch or "
                       "fewer groups");
  const double epsilon = c.real("eps", 1e-5);
  const Normalized y = normalize(grouped, axes, epsilon);
  return {moveAxis(affine(c, reshape(y.value, x.shape())), -1, 1), y.mean,
          rsqrt(y.variance + epsilon)};
}

Tensor rmsNorm(Call& c) {
  const Tensor x = c.self();
  const Axes axes = normalizedAxes(c);
  const double epsilon = c.real("eps", x.element().isF32() ? 0x1p-23 : 0x1p-52);
  return affine(c, x * keepAxes(rsqrt(mean(x * x, axes) + epsilon), x, axes));
}

// And the norms. A `dim` of -1 means one norm of everything.
Tensors weightNorm(Call& c) {
  const Tensor direction = c.tensor("v");
  Axes axes = allAxes(direction);
  if (const int64_t own = c.integer("dim", 0); own != -1) llvm::erase(axes, direction.axis(own));
  const Tensor norms = keepAxes(vectorNorm(direction, 2, axes), direction, axes);
  return {direction * (c.tensor("g") / norms), norms};
}

// ------------------------------------------------------------------------------------ attention

Tensor scaledAttention(Call& c) {
  const Tensor query = c.tensor("query");
  auto forEachHead = [&](StringRef name) {
    const Tensor x = c.tensor(name);
    return c.flag("enable_gqa") ? repeatEach(x, -3, floorDiv(query.dim(-3), x.dim(-3))) : x;
  };
  const Tensor key = forEachHead("key");
  const Tensor value = forEachHead("value");

  const Size width = query.dim(-1);
  const Tensor scale = c.has("scale") || width.isConstant()
                           ? c.operand("scale", 1 / std::sqrt(width.offset()))
                           : rsqrt(c.context().toTensor(width, c.element()));
  const bool causal = c.flag("is_causal");
  const Tensor mask = c.optionalTensor("attn_mask");
  const double dropped = c.real("dropout_p", 0);
  if (const std::optional<double> number = constantValue(scale); number && dropped == 0) {
    return attention(query, key, value, *number, causal, mask);
  }
  return matmul(dropout(c.context(), attentionWeights(query, key, scale, causal, mask), dropped),
                value);
}

// ------------------------------------------------------------------------------------ recurrent

// The next state, from the two projections and the state before. The output is first in a state.
using Cell = Tensors (*)(const Tensor& fromInput, const Tensor& fromHidden, const Tensors& state);

Tensor gate(const Tensor& x, int64_t which, int64_t gates) {
  const Size width = floorDiv(x.dim(-1), gates);
  return slice(x, -1, width * which, width);
}

Tensors lstmCell(const Tensor& fromInput, const Tensor& fromHidden, const Tensors& state) {
  expect(state.size() == 2, "an LSTM has two states");
  const Tensor all = fromInput + fromHidden;
  const Tensor memory =
      sigmoid(gate(all, 1, 4)) * state[1] + sigmoid(gate(all, 0, 4)) * tanh(gate(all, 2, 4));
  return {sigmoid(gate(all, 3, 4)) * tanh(memory), memory};
}

Tensors gruCell(const Tensor& fromInput, const Tensor& fromHidden, const Tensors& state) {
  const Tensor reset = sigmoid(gate(fromInput, 0, 3) + gate(fromHidden, 0, 3));
  const Tensor keep = sigmoid(gate(fromInput, 1, 3) + gate(fromHidden, 1, 3));
  const Tensor candidate = tanh(gate(fromInput, 2, 3) + reset * gate(fromHidden, 2, 3));
  return {(state[0] - candidate) * keep + candidate};
}

Tensors tanhCell(const Tensor& fromInput, const Tensor& fromHidden, const Tensors&) {
  return {tanh(fromInput + fromHidden)};
}

Tensors reluCell(const Tensor& fromInput, const Tensor& fromHidden, const Tensors&) {
  return {relu(fromInput + fromHidden)};
}

Tensor project(const Tensor& x, const Tensor& weight, const Tensor& bias = {}) {
  const Tensor y = matmul(x, swapAxes(weight, 0, 1));
  return bias ? y + bias : y;
}

// One direction of one layer over [batch, time, features], unrolled. `weights` are those for the
// input and the hidden state, their biases if any, and an LSTM's output projection if any.
Tensor sweep(Cell cell, const Tensor& x, llvm::ArrayRef<Tensor> weights, bool backwards,
             Tensors& state) {
  const bool biased = weights.size() >= 4;
  const Tensor fromInputs = project(x, weights[0], biased ? weights[2] : Tensor());
  const int64_t steps = x.dim(1).offset();
  Tensors outputs(steps);
  for (int64_t i = 0; i < steps; ++i) {
    const int64_t time = backwards ? steps - 1 - i : i;
    const Tensor fromHidden = project(state[0], weights[1], biased ? weights[3] : Tensor());
    state = cell(pick(fromInputs, 1, time), fromHidden, state);
    if (weights.size() % 2 == 1) state[0] = project(state[0], weights.back());
    outputs[time] = state[0];
  }
  return stack(outputs, 1);
}

Tensors recurrent(Call& c, Cell cell) {
  constexpr int64_t kMaxSteps = 4096;
  const bool batchFirst = c.flag("batch_first");
  Tensor x = batchFirst ? c.self() : swapAxes(c.self(), 0, 1);
  supportOnly(x.dim(1).constant().value_or(INT64_MAX) <= kMaxSteps,
              "with a sequence length that is not fixed, or is above " + llvm::Twine(kMaxSteps));
  const Tensors initial = c.tensors("hx");
  // PyTorch 2.10 traces an LSTM's last states as [layers, 1, batch, width], and runs them without
  // the 1.
  if (initial.size() == 2) c.distrustRecordedRanks();
  const Tensors weights = c.tensors("params");
  const int64_t layers = c.integer("num_layers");
  const int64_t directions = c.flag("bidirectional") ? 2 : 1;
  const int64_t each = layers > 0 ? std::ssize(weights) / (layers * directions) : 0;
  expect(each >= 2, "there are too few weights");

  llvm::SmallVector<Tensors> finals(initial.size());
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (layer > 0 && c.flag("train")) x = dropout(c.context(), x, c.real("dropout"));
    Tensors outputs;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t index = layer * directions + direction;
      Tensors state =
          llvm::map_to_vector(initial, [&](const Tensor& h) { return pick(h, 0, index); });
      outputs.push_back(
          sweep(cell, x, llvm::ArrayRef(weights).slice(index * each, each), direction == 1, state));
      for (auto [all, last] : llvm::zip(finals, state)) all.push_back(last);
    }
    x = concatenate(outputs, -1);
  }
  Tensors results = {batchFirst ? x : swapAxes(x, 0, 1)};
  for (const Tensors& all : finals) results.push_back(stack(all, 0));
  return results;
}

void addRecurrent(OpTable& table, const std::string& name, Cell cell) {
  table.add(name + ".input", [cell](Call& c) { return recurrent(c, cell); });
  table.add(name + "_cell", [cell](Call& c) {
    const Tensors state = c.tensors("hx");
    return cell(project(c.self(), c.tensor("w_ih"), c.optionalTensor("b_ih")),
                project(state[0], c.tensor("w_hh"), c.optionalTensor("b_hh")), state);
  });
}

}  // namespace

void addLayerRules(OpTable& table) {
  table.add(
      "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats "
      "_native_batch_norm_legit_no_training",
      [](Call& c) { return batchNorm(c, false); });
  table.add("_native_batch_norm_legit_functional", [](Call& c) { return batchNorm(c, true); });
  table.add("instance_norm", instanceNorm);
  table.add("layer_norm native_layer_norm", layerNorm);
  table.add("group_norm native_group_norm", groupNorm);
  table.add("rms_norm", rmsNorm);
  table.add("_weight_norm _weight_norm_interface", weightNorm);

  table.add("scaled_dot_product_attention", scaledAttention);

  addRecurrent(table, "lstm", lstmCell);
  addRecurrent(table, "gru", gruCell);
  addRecurrent(table, "rnn_tanh", tanhCell);
  addRecurrent(table, "rnn_relu", reluCell);
}

}  // namespace lockstep::pt2
