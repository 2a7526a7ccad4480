// Replaces each ls.gradient by the ordinary ops of clipping and of the update rule, as torch.optim
// computes them. Hyperparameters are states, so that kernels do not depend on their values; like
// PyTorch's, they are combined in double precision.
//
// Under ZeRO the same ops work on sharded vectors, and placements do the rest: a partial gradient
// that is wanted split is a reduce-scatter, and the norm of split gradients is a partial sum.
//
// Checks on the loss, the buffers and the gradients come before the update, so a step that would
// spoil the state fails and changes nothing.

#include <numbers>
#include "ops/collectives.h"
#include "ops/core/location.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "passes/analysis/parameters.h"
#include "passes/passes.h"
#include "passes/training/conditional_update.h"

namespace lockstep {
namespace {

constexpr llvm::StringLiteral kNotApplied =
    ", so the step was not applied; to train on regardless, compile with --allow-non-finite";

// An update that joined the kernel of its check would precede the commit, and need a copy. So
// the `last` of a run of checks ends its kernel.
void refuseStepUnless(const Tensor& holds, const llvm::Twine& problem, bool last = true) {
  failUnless(holds, (problem + kNotApplied).str(), /*barrier=*/last);
}

class Optimizer {
 public:
  // The scalars of one parameter's update. Only Adam has the last two.
  struct Rates {
    Tensor lr, decay, stepSize, correction;
  };

  // runtime/checkpoint/states.cc knows the names of the counters and the moments.
  explicit Optimizer(Pass& pass) : b_(pass.b), recipe_(pass.recipe) {
    const Tensor steps = stepCounter(b_);
    // Every plan has it, since a checkpoint may come from one that scales its loss.
    skipped_ = addState(b_, "optimizer.skipped_steps", "optimizer", steps.type(), 0);
    updates_ = steps - skipped_;
    share_ = scheduled(cast(updates_, b_.getF64Type()));
    if (recipe_.momentum != 0) momentum_ = hyperparameter("momentum", recipe_.momentum);
    if (recipe_.optimizer == "sgd") return;
    beta1_ = hyperparameter("beta1", recipe_.beta1);
    beta2_ = hyperparameter("beta2", recipe_.beta2);
    eps_ = hyperparameter("eps", recipe_.eps);
  }

  // What every gradient is multiplied by, as in clip_grad_norm_.
  Tensor clipFactor(const Tensor& norm) {
    return minimum(hyperparameter("clip_norm", *recipe_.clipNorm) / (norm + 1e-6), 1);
  }

  // As torch.amp.GradScaler does.
  void adjustLossScale(const Tensor& finite) {
    const Tensor scale = lossScale(b_, recipe_.lossScale);
    // Much further down, the scale would have no inverse, and every update would be skipped.
    constexpr double kLeastScale = 0x1p-100;
    if (!recipe_.allowNonFinite) {
      refuseStepUnless(finite | less(kLeastScale, scale),
                       "the gradients are NaN or infinite at any loss scale");
    }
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

  Rates ratesFor(StateOp parameter) {
    std::pair<std::string, double> lr = {"lr", recipe_.lr};
    std::pair<std::string, double> decay = {"weight_decay", recipe_.weightDecay};
    std::string glob;
    for (auto [number, group] : llvm::enumerate(recipe_.groups)) {
      if (!isInGroup(parameter, group)) continue;
      const std::string prefix = "group" + std::to_string(number) + ".";
      if (group.lr) {
        lr = {prefix + "lr", *group.lr};
        glob = group.match;
      }
      if (group.weightDecay) decay = {prefix + "weight_decay", *group.weightDecay};
    }
    Rates rates{hyperparameter(lr.first, lr.second), hyperparameter(decay.first, decay.second)};
    if (!glob.empty()) {
      // By this second name, a checkpoint finds the group in a recipe that numbers it otherwise.
      auto state = rates.lr.value().getDefiningOp<StateOp>();
      state.setNamesAttr(b_.getStrArrayAttr({state.firstName(), "optimizer.lr of " + glob}));
    }
    if (share_) rates.lr = rates.lr * share_;
    if (recipe_.optimizer == "sgd") return rates;
    const Tensor count = cast(updates_ - missedUpdates(parameter), b_.getF64Type()) + 1;
    const mlir::Type element = parameter.getType().getElement();
    rates.stepSize = cast(rates.lr / (1 - pow(beta1_, count)), element);
    rates.correction = cast(rsqrt(1 - pow(beta2_, count)), element);
    return rates;
  }

  // For a parameter that gets no gradient here. Another plan may share this state, and train it.
  void skip(StateOp parameter) {
    if (recipe_.optimizer == "sgd") return;
    const Tensor missed = missedUpdates(parameter);
    update(missed, missed + 1);
  }

  // The parameter's next value. With `sharded`, `weight`, `g` and the result are such vectors.
  Tensor step(StateOp parameter, const Rates& rates, Tensor weight, Tensor g, bool sharded) {
    const auto& [lr, decay, stepSize, correction] = rates;
    auto value = [&](const Tensor& scalar) { return cast(scalar, g.element()); };
    // An optimiser state, which becomes `keep` of itself plus `added`.
    auto accumulate = [&](llvm::StringRef name, const Tensor& keep, const Tensor& added) {
      const Tensor state = addState(b_, ("optimizer." + name + "." + parameter.firstName()).str(),
                                    "optimizer", weight.type(), 0);
      if (sharded) {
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
    return weight - mean * stepSize / (sqrt(square) * correction + value(eps_));
  }

 private:
  // Adam counts each parameter's own updates, which are all but these.
  Tensor missedUpdates(StateOp parameter) {
    return addState(b_, ("optimizer.start_step." + parameter.firstName()).str(), "optimizer",
                    updates_.type(), 0);
  }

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

  Builder& b_;
  const Recipe& recipe_;
  llvm::StringMap<Tensor> hyperparameters_;
  Tensor skipped_, updates_, share_, momentum_, beta1_, beta2_, eps_;
};

// In double precision, where no float32 can overflow it.
Tensor sumOfSquares(const Tensor& g) {
  const Tensor wide = cast(g, g.builder().getF64Type());
  return sum(wide * wide, allAxes(wide));
}

Tensor any(const Tensor& x) { return reduce(x, Reduction::Max, allAxes(x)); }

void checkLoss(Pass& pass) {
  auto outputs = pass.body().getOps<OutputOp>();
  if (outputs.empty() || pass.recipe.allowNonFinite) return;
  const Tensor loss = pass.b((*outputs.begin()).getValue());
  pass.b.setLocation(loss.value().getLoc());
  failUnless(isFinite(loss), ("the loss is NaN or infinite" + kNotApplied).str());
}

// A model may keep infinities in a buffer, or start one as NaN, so only a new NaN is a fault.
void checkBuffers(Pass& pass) {
  if (pass.recipe.allowNonFinite) return;
  llvm::SmallVector<std::pair<StateOp, Tensor>> spoilt;
  for (UpdateOp op : pass.body().getOps<UpdateOp>()) {
    const Tensor state = pass.b(op.getState());
    if (!isFloat(state.element())) continue;
    spoilt.emplace_back(op.getState().getDefiningOp<StateOp>(),
                        any(equal(state, state) & isNan(pass.b(op.getValue()))));
  }
  for (auto [state, fails] : spoilt)
    refuseStepUnless(~fails, "forward writes NaN to '" + state.firstName() + "'");
}

// `squares` has each gradient's sum of squares if the recipe needs those anyway, and else nothing.
void checkGradients(Pass& pass, llvm::ArrayRef<GradientOp> ops, llvm::ArrayRef<Tensor> gradients,
                    llvm::ArrayRef<Tensor> squares) {
  // All the reductions come first, so that under ZeRO they can share a collective.
  const auto spoilt = llvm::map_to_vector(squares.empty() ? gradients : squares,
                                          [](const Tensor& x) { return any(~isFinite(x)); });
  // Equal reductions can share a launch only if they hold no check. The checks then share another.
  const bool apart = pass.recipe.describeTarget().batchesLaunches;
  if (apart) {
    for (const Tensor& fails : spoilt)
      pass.b.make<KeepOp>(fails.value(), {{"barrier", pass.b.flag(true)}}, {});
  }
  for (auto [op, fails] : llvm::zip(ops, spoilt)) {
    const llvm::StringRef name = op->getOperand(0).getDefiningOp<StateOp>().firstName();
    refuseStepUnless(~fails, "the gradient of '" + name + "' is NaN or infinite",
                     /*last=*/!apart || op == ops.back());
  }
}

// Leaves the Builder where the optimiser's ops go.
void checkForward(Pass& pass) {
  pass.b.setInsertionPointToEnd(&pass.body());
  checkLoss(pass);
  pass.b.setLocation(makeLocation(pass.b.getContext(), {.module = kOptimizerModule.str()}));
  checkBuffers(pass);
}

}  // namespace

void addOptimizer(Pass& pass) {
  const auto ops = llvm::to_vector(pass.body().getOps<GradientOp>());
  Builder& b = pass.b;
  const Recipe& recipe = pass.recipe;
  if (recipe.optimizer == "none" && !recipe.eval) {
    checkForward(pass);
    stepCounter(b);
  }
  if (ops.empty()) return;
  auto isSharded = [&](GradientOp op) {
    return recipe.zero > 0 && op.getState().getType().elements().offset() > 1;
  };
  llvm::SmallVector<Tensor> gradients;
  for (GradientOp op : ops) {
    b.moveAfter(op.getValue().getDefiningOp());
    gradients.push_back(isSharded(op) ? shardFlat(b(op.getValue())) : b(op.getValue()));
  }

  checkForward(pass);
  Optimizer optimizer(pass);
  if (recipe.scalesLoss()) {
    const Tensor inverse = 1 / lossScale(b, recipe.lossScale);
    for (Tensor& g : gradients) g = g * cast(inverse, g.element());
  }
  llvm::SmallVector<Tensor> squares;
  if (recipe.clipNorm || recipe.scalesLoss())
    squares = llvm::map_to_vector(gradients, sumOfSquares);
  if (!recipe.scalesLoss() && !recipe.allowNonFinite) checkGradients(pass, ops, gradients, squares);
  Tensor total;
  for (const Tensor& own : squares) total = total ? total + own : own;
  const Tensor clip = recipe.clipNorm ? optimizer.clipFactor(sqrt(total)) : Tensor();
  const Tensor finite = recipe.scalesLoss() ? isFinite(total) : Tensor();
  if (finite) optimizer.adjustLossScale(finite);

  // Ahead of all the updates, so that these scalars share kernels and a GPU can batch the rest.
  const auto rates = llvm::map_to_vector(ops, [&](GradientOp op) {
    return optimizer.ratesFor(op.getState().getDefiningOp<StateOp>());
  });
  for (StateOp state : llvm::to_vector(pass.body().getOps<StateOp>())) {
    if (state.getTrainable() && llvm::none_of(state->getUsers(), llvm::IsaPred<GradientOp>))
      optimizer.skip(state);
  }
  llvm::DenseMap<mlir::Value, UpdateOp> written;
  for (UpdateOp op : pass.body().getOps<UpdateOp>()) written[op.getState()] = op;
  for (auto [op, g, own] : llvm::zip(ops, gradients, rates)) {
    const Tensor state = b(op->getOperand(0));
    // The forward pass may have written the parameter; the update starts from that.
    Tensor weight = state;
    if (UpdateOp earlier = written.lookup(state.value())) {
      weight = b(earlier.getValue());
      earlier.erase();
    }
    const bool sharded = isSharded(op);
    const Tensor next = optimizer.step(state.value().getDefiningOp<StateOp>(), own,
                                       sharded ? shardFlat(weight) : weight,
                                       clip ? g * cast(clip, g.element()) : g, sharded);
    update(state, sharded ? unshardFlat(next, state.shape()) : next);
    op->erase();
  }
  if (!recipe.scalesLoss()) return;
  for (UpdateOp op : pass.body().getOps<UpdateOp>()) {
    if (!written.contains(op.getState()) || op.getState().getDefiningOp<StateOp>().getTrainable())
      updateOnlyIf(b, op, finite.value());
  }
}

}  // namespace lockstep
