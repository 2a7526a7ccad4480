#include "ops/composites/recurrent.h"

#include "ops/composites/products.h"
#include "ops/pointwise.h"
#include "ops/views.h"

namespace lockstep {
namespace {

Tensor gate(const Tensor& x, int64_t which, int64_t gates) {
  const Size width = floorDiv(x.dim(-1), gates);
  return slice(x, -1, width * which, width);
}

}  // namespace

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

Tensor sweep(Cell cell, const Tensor& x, llvm::ArrayRef<Tensor> weights, bool backwards,
             Tensors& state) {
  const bool biased = weights.size() >= 4;
  const Tensor fromInputs = linear(x, weights[0], biased ? weights[2] : Tensor());
  const int64_t steps = x.dim(1).offset();
  Tensors outputs(steps);
  for (int64_t i = 0; i < steps; ++i) {
    const int64_t time = backwards ? steps - 1 - i : i;
    const Tensor fromHidden = linear(state[0], weights[1], biased ? weights[3] : Tensor());
    state = cell(pick(fromInputs, 1, time), fromHidden, state);
    if (weights.size() % 2 == 1) state[0] = linear(state[0], weights.back());
    outputs[time] = state[0];
  }
  return stack(outputs, 1);
}

}  // namespace lockstep
