// Replaces each ls.gradient by the ordinary ops of clipping and of the update rule, as torch.optim
// computes them. Hyperparameters are states, so that kernels do not depend on their values; like
// PyTorch's, they are combined in double precision.

#include "ops/core/location.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

class Optimizer {
 public:
  explicit Optimizer(Pass& pass) : b_(pass.b), recipe_(pass.recipe) {
    lr_ = hyperparameter("lr", recipe_.lr);
    decay_ = hyperparameter("weight_decay", recipe_.weightDecay);
    if (recipe_.momentum != 0) momentum_ = hyperparameter("momentum", recipe_.momentum);
    if (recipe_.optimizer == "sgd") return;
    beta1_ = hyperparameter("beta1", recipe_.beta1);
    beta2_ = hyperparameter("beta2", recipe_.beta2);
    eps_ = hyperparameter("eps", recipe_.eps);
    const Tensor step = cast(stepCounter(b_) + 1, b_.getF64Type());
    stepSize_ = lr_ / (1 - pow(beta1_, step));
    correction_ = rsqrt(1 - pow(beta2_, step));
  }

  // What every gradient is multiplied by, as in clip_grad_norm_.
  Tensor clipFactor(llvm::ArrayRef<GradientOp> gradients, double limit) {
    Tensor squares;
    for (GradientOp op : gradients) {
      const Tensor g = b_(op.getValue());
      const Tensor own = cast(sum(g * g, allAxes(g)), b_.getF64Type());
      squares = squares ? squares + own : own;
    }
    return minimum(hyperparameter("clip_norm", limit) / (sqrt(squares) + 1e-6), 1);
  }

  Tensor step(StateOp parameter, Tensor weight, Tensor g) {
    auto value = [&](const Tensor& scalar) { return cast(scalar, g.element()); };
    // An optimiser state, which becomes `keep` of itself plus `added`.
    auto accumulate = [&](llvm::StringRef name, const Tensor& keep, const Tensor& added) {
      const Tensor state = addState(b_, ("optimizer." + name + "." + parameter.firstName()).str(),
                                    "optimizer", parameter.getType(), 0);
      const Tensor next = state * value(keep) + added;
      update(state, next);
      return next;
    };

    if (recipe_.optimizer == "adamw") {
      weight = weight * value(1 - lr_ * decay_);
    } else {
      g = g + weight * value(decay_);
    }
    if (recipe_.optimizer == "sgd") {
      return weight - (momentum_ ? accumulate("momentum_buffer", momentum_, g) : g) * value(lr_);
    }
    const Tensor mean = accumulate("exp_avg", beta1_, g * value(1 - beta1_));
    const Tensor square = accumulate("exp_avg_sq", beta2_, g * g * value(1 - beta2_));
    return weight - mean * value(stepSize_) / (sqrt(square) * value(correction_) + value(eps_));
  }

 private:
  Tensor hyperparameter(llvm::StringRef name, double value) {
    return addState(b_, ("optimizer." + name).str(), "hyperparameter",
                    TensorType::of(b_.getF64Type(), {}), value);
  }

  Builder& b_;
  const Recipe& recipe_;
  Tensor lr_, decay_, momentum_, beta1_, beta2_, eps_, stepSize_, correction_;
};

}  // namespace

void addOptimizer(Pass& pass) {
  const auto gradients = llvm::to_vector(pass.body().getOps<GradientOp>());
  if (gradients.empty()) return;
  Builder& b = pass.b;
  b.setInsertionPointToEnd(&pass.body());
  b.setLocation(makeLocation(b.getContext(), {.module = "optimizer"}));
  stepCounter(b);
  Optimizer optimizer(pass);
  const Tensor clip =
      pass.recipe.clipNorm ? optimizer.clipFactor(gradients, *pass.recipe.clipNorm) : Tensor();

  llvm::DenseMap<mlir::Value, UpdateOp> written;
  for (UpdateOp op : pass.body().getOps<UpdateOp>()) written[op.getState()] = op;
  for (GradientOp op : gradients) {
    const Tensor state = b(op.getState());
    // The forward pass may have written the parameter; the update starts from that.
    Tensor weight = state;
    if (UpdateOp earlier = written.lookup(op.getState())) {
      weight = b(earlier.getValue());
      earlier.erase();
    }
    Tensor g = b(op.getValue());
    if (clip) g = g * cast(clip, g.element());
    update(state, optimizer.step(op.getState().getDefiningOp<StateOp>(), weight, g));
    op.erase();
  }
}

}  // namespace lockstep
