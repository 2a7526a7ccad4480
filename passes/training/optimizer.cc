#include "passes/training/optimizer.h"

#include <numbers>

#include "ops/pointwise.h"

namespace lockstep {

// runtime/checkpoint/states.cc knows the counter's name.
Schedule::Schedule(Pass& pass) : b_(pass.b), recipe_(pass.recipe) {
  const Tensor steps = stepCounter(b_);
  // Every plan has it, since a checkpoint may come from one that scales its loss.
  skipped_ = addState(b_, "optimizer.skipped_steps", "optimizer", steps.type(), 0);
  updates_ = steps - skipped_;
  share_ = shareAfter(cast(updates_, b_.getF64Type()));
}

Tensor Schedule::hyperparameter(const std::string& name, double value) {
  Tensor& state = hyperparameters_[name];
  if (!state)
    state = addState(b_, "optimizer." + name, "hyperparameter", TensorType::of(b_.getF64Type(), {}),
                     value);
  return state;
}

Tensor Schedule::scheduled(const Tensor& rate) const {
  return share_ ? rate * cast(share_, rate.element()) : rate;
}

// The share of each learning rate that applies after `done` updates. Null if it is always 1.
Tensor Schedule::shareAfter(const Tensor& done) {
  if (recipe_.schedule == "constant" && recipe_.warmupSteps == 0) return {};
  const Tensor warmup = hyperparameter("warmup_steps", recipe_.warmupSteps);
  const Tensor rising = minimum((done + 1) / warmup, 1);
  if (recipe_.schedule == "constant") return rising;
  const bool drops = recipe_.schedule == "step";
  const Tensor steps = hyperparameter("schedule_steps", recipe_.scheduleSteps);
  const Tensor factor =
      hyperparameter("schedule_factor", recipe_.scheduleFactor.value_or(drops ? 0.1 : 0));
  if (drops) return rising * pow(factor, floor(done / steps));
  const Tensor progress = minimum(relu(done - warmup) / (steps - warmup), 1);
  const Tensor left =
      recipe_.schedule == "cosine" ? (1 + cos(progress * std::numbers::pi)) * 0.5 : 1 - progress;
  return rising * (factor + (1 - factor) * left);
}

bool isSharded(const Recipe& recipe, StateOp state) {
  return recipe.zero > 0 && state.getType().elements().offset() > 1;
}

void shardState(StateOp state) {
  const TensorType type = state.getType();
  state.getResult().setType(type.with(Shape{type.elements()}));
  state.setWholeAttr(ShapeAttr::get(state.getContext(), Shape(type.getShape())));
}

}  // namespace lockstep
