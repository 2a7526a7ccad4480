// Replaces each ls.gradient by the ordinary ops of clipping and of the update rule, as torch.optim
// computes them. Hyperparameters are states, so that kernels do not depend on their values; like
// PyTorch's, they are combined in double precision.
//
// Under ZeRO the same ops work on dispersed vectors, and placements do the rest: a partial gradient
// that is wanted split is a reduce-scatter, and the norm of split gradients is a partial sum.

#include <numbers>
#include "ops/collectives.h"
#include "ops/core/location.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

class Optimizer {
 public:
  explicit Optimizer(Pass& pass) : b_(pass.b), recipe_(pass.recipe) {
    Tensor updates = stepCounter(b_);
    if (recipe_.scalesLoss()) {
      skipped_ = addState(b_, "optimizer.skipped_steps", "optimizer", updates.type(), 0);
      updates = updates - skipped_;
    }
    const Tensor done = cast(updates, b_.getF64Type());
    share_ = scheduled(done);
    if (recipe_.momentum != 0) momentum_ = hyperparameter("momentum", recipe_.momentum);
    if (recipe_.optimizer == "sgd") return;
    beta1_ = hyperparameter("beta1", recipe_.beta1);
    beta2_ = hyperparameter("beta2", recipe_.beta2);
    eps_ = hyperparameter("eps", recipe_.eps);
    meanWeight_ = 1 - pow(beta1_, done + 1);
    correction_ = rsqrt(1 - pow(beta2_, done + 1));
  }

  // What every gradient is multiplied by, as in clip_grad_norm_.
  Tensor clipFactor(const Tensor& norm) {
    return minimum(hyperparameter("clip_norm", *recipe_.clipNorm) / (norm + 1e-6), 1);
  }

  // As torch.amp.GradScaler does.
  void adjustLossScale(const Tensor& finite) {
    const Tensor scale = lossScale(b_, recipe_.lossScale);
    const Tensor streak =
        addState(b_, "optimizer.loss_scale_streak", "optimizer", skipped_.type(), 0);
    const Tensor grows = lessEqual(
        cast(hyperparameter("loss_scale_steps", recipe_.lossScaleSteps), streak.element()),
        streak + 1);
    update(scale,
           select(finite, select(grows & isFinite(scale * 2), scale * 2, scale), scale * 0.5));
    update(streak, select(finite & ~grows, streak + 1, 0));
    update(skipped_, select(finite, skipped_, skipped_ + 1));
    const bool taken = llvm::any_of(b_.getInsertionBlock()->getOps<OutputOp>(),
                                    [](OutputOp op) { return op.getName() == "loss_scale"; });
    if (!taken) b_.make<OutputOp>(scale.value(), {{"name", llvm::StringRef("loss_scale")}}, {});
  }

  // The parameter's next value. With `dispersed`, `weight`, `g` and the result are such vectors.
  Tensor step(StateOp parameter, Tensor weight, Tensor g, bool dispersed) {
    const auto [lr, decay, stepSize] = ratesFor(parameter);
    auto value = [&](const Tensor& scalar) { return cast(scalar, g.element()); };
    // An optimiser state, which becomes `keep` of itself plus `added`.
    auto accumulate = [&](llvm::StringRef name, const Tensor& keep, const Tensor& added) {
      const Tensor state = addState(b_, ("optimizer." + name + "." + parameter.firstName()).str(),
                                    "optimizer", weight.type(), 0);
      if (dispersed) {
        state.value().getDefiningOp<StateOp>().setWholeAttr(
            ShapeAttr::get(b_.getContext(), Shape(parameter.getType().getShape())));
      }
      const Tensor next = state * value(keep) + added;
      update(state, next);
      return next;
    };
    if (recipe_.optimizer == "adamw") {
      weight = weight * value(1 - lr * decay);
    } else {
      g = g + weight * value(decay);
    }
    if (recipe_.optimizer == "sgd") {
      const Tensor velocity = momentum_ ? accumulate("momentum_buffer", momentum_, g) : g;
      return weight - (recipe_.nesterov ? g + velocity * value(momentum_) : velocity) * value(lr);
    }
    const Tensor mean = accumulate("exp_avg", beta1_, g * value(1 - beta1_));
    const Tensor square = accumulate("exp_avg_sq", beta2_, g * g * value(1 - beta2_));
    return weight - mean * value(stepSize) / (sqrt(square) * value(correction_) + value(eps_));
  }

 private:
  struct Rates {
    Tensor lr, decay, stepSize;
  };

  Tensor hyperparameter(const std::string& name, double value) {
    Tensor& state = hyperparameters_[name];
    if (!state)
      state = addState(b_, "optimizer." + name, "hyperparameter",
                       TensorType::of(b_.getF64Type(), {}), value);
    return state;
  }

  // The share of each learning rate that applies after `done` updates. Null if it is always 1.
  Tensor scheduled(const Tensor& done) {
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

  Rates ratesFor(StateOp parameter) {
    std::pair<std::string, double> lr = {"lr", recipe_.lr};
    std::pair<std::string, double> decay = {"weight_decay", recipe_.weightDecay};
    for (auto [number, group] : llvm::enumerate(recipe_.groups)) {
      if (!isInGroup(parameter, group)) continue;
      const std::string prefix = "group" + std::to_string(number) + ".";
      if (group.lr) lr = {prefix + "lr", *group.lr};
      if (group.weightDecay) decay = {prefix + "weight_decay", *group.weightDecay};
    }
    Rates rates{hyperparameter(lr.first, lr.second), hyperparameter(decay.first, decay.second)};
    if (share_) rates.lr = rates.lr * share_;
    if (meanWeight_) rates.stepSize = rates.lr / meanWeight_;
    return rates;
  }

  Builder& b_;
  const Recipe& recipe_;
  llvm::StringMap<Tensor> hyperparameters_;
  Tensor skipped_, share_, momentum_, beta1_, beta2_, eps_, meanWeight_, correction_;
};

// All the sums come first, so that they can share a collective.
Tensor normOf(llvm::ArrayRef<Tensor> gradients) {
  const auto sums =
      llvm::map_to_vector(gradients, [](const Tensor& g) { return sum(g * g, allAxes(g)); });
  Tensor squares;
  for (const Tensor& own : sums) {
    const Tensor wide = cast(own, own.builder().getF64Type());
    squares = squares ? squares + wide : wide;
  }
  return sqrt(squares);
}

void checkLoss(Pass& pass) {
  auto outputs = pass.body().getOps<OutputOp>();
  if (outputs.empty() || pass.recipe.allowNonFinite) return;
  const Tensor loss = pass.b((*outputs.begin()).getValue());
  pass.b.setLocation(loss.value().getLoc());
  failUnless(isFinite(loss),
             "the loss is NaN or infinite, so the step was not applied; to train on regardless, "
             "compile with --allow-non-finite");
}

}  // namespace

void addOptimizer(Pass& pass) {
  const auto ops = llvm::to_vector(pass.body().getOps<GradientOp>());
  Builder& b = pass.b;
  const Recipe& recipe = pass.recipe;
  if (recipe.optimizer == "none" && !recipe.eval) {
    b.setInsertionPointToEnd(&pass.body());
    checkLoss(pass);
    stepCounter(b);
  }
  if (ops.empty()) return;
  auto isDispersed = [&](GradientOp op) {
    return recipe.zero > 0 && op.getState().getType().elements().offset() > 1;
  };
  llvm::SmallVector<Tensor> gradients;
  for (GradientOp op : ops) {
    b.moveAfter(op.getValue().getDefiningOp());
    gradients.push_back(isDispersed(op) ? disperse(b(op.getValue())) : b(op.getValue()));
  }

  b.setInsertionPointToEnd(&pass.body());
  checkLoss(pass);
  b.setLocation(makeLocation(b.getContext(), {.module = kOptimizerModule.str()}));
  Optimizer optimizer(pass);
  if (recipe.scalesLoss()) {
    const Tensor inverse = 1 / lossScale(b, recipe.lossScale);
    for (Tensor& g : gradients) g = g * cast(inverse, g.element());
  }
  const Tensor norm = recipe.clipNorm || recipe.scalesLoss() ? normOf(gradients) : Tensor();
  const Tensor clip = recipe.clipNorm ? optimizer.clipFactor(norm) : Tensor();
  const Tensor finite = norm ? isFinite(norm) : Tensor();
  if (recipe.scalesLoss()) {
    optimizer.adjustLossScale(finite);
  } else if (finite && !recipe.allowNonFinite) {
    failUnless(finite,
               "the gradients' norm is NaN or infinite, so the step was not applied; to train on "
               "regardless, compile with --allow-non-finite");
  }

  llvm::DenseMap<mlir::Value, UpdateOp> written;
  for (UpdateOp op : pass.body().getOps<UpdateOp>()) written[op.getState()] = op;
  for (auto [op, g] : llvm::zip(ops, gradients)) {
    const Tensor state = b(op->getOperand(0));
    // The forward pass may have written the parameter; the update starts from that.
    Tensor weight = state;
    if (UpdateOp earlier = written.lookup(state.value())) {
      weight = b(earlier.getValue());
      earlier.erase();
    }
    const bool dispersed = isDispersed(op);
    const Tensor next = optimizer.step(state.value().getDefiningOp<StateOp>(),
                                       dispersed ? disperse(weight) : weight,
                                       clip ? g * cast(clip, g.element()) : g, dispersed);
    update(state, dispersed ? collect(next, state.shape()) : next);
    op->erase();
  }
  if (!recipe.scalesLoss()) return;
  for (UpdateOp op : pass.body().getOps<UpdateOp>()) {
    if (!written.contains(op.getState()) || op.getState().getDefiningOp<StateOp>().getTrainable())
      updateOnlyIf(b, op, finite.value());
  }
}

}  // namespace lockstep
