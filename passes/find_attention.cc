// Finds attention that was written out as a product, a scale, a mask, a softmax and a product, and
// gives it to the library too. It must be the only use of its scores and weights.

#include <cmath>
#include <limits>
#include "ops/attention.h"
#include "ops/contraction_ops.h"
#include "ops/core/location.h"
#include "ops/generators.h"
#include "ops/matching.h"
#include "ops/normalization_ops.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"
#include "ops/views.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Walks from the weights back to the first product.
class Matcher {
 public:
  Matcher(Builder& b, MatMulOp last) : b_(b), last_(last), at_(last.getLhs()) {}

  bool match() {
    auto softmax = llvm::dyn_cast_or_null<SoftmaxOp>(take("softmax"));
    if (!softmax || softmax.getLog() || softmax.getAxis() + 1 != softmax.getType().rank())
      return false;
    zeroRows_ = softmax.getMasked();
    at_ = softmax.getOperand();
    takeMask();
    while (takeFactor()) {
    }
    first_ = llvm::dyn_cast_or_null<MatMulOp>(take("matmul"));
    return first_ && scale_ > 0 && std::isfinite(scale_);
  }

  mlir::Value mask() const { return mask_; }

  // Null unless the shapes and the precision suit the library.
  Tensor fuse(bool half) {
    if (half && (keepsFloat32(first_.getLoc()) || keepsFloat32(last_.getLoc()))) return {};
    const int64_t rank = last_.getType().rank();
    auto withHeads = [&](const Tensor& x) {
      return rank == 3 && x.rank() == 3 ? unsqueeze(x, 1) : x;
    };
    const Tensor query = withHeads(b_(first_.getLhs()));
    const Tensor key = withHeads(swapAxes(b_(first_.getRhs()), -2, -1));
    const Tensor value = withHeads(b_(last_.getRhs()));
    if (!suitsLibrary(query, key, value)) return {};
    Tensor bias = mask_ ? withHeads(b_(mask_)) : Tensor();
    if (bias && isBool(bias.element())) {
      const Tensor zero = scalar(b_, query.element(), 0);
      bias = hides_ ? select(bias, -kInfinity, zero) : select(bias, zero, -kInfinity);
    }
    auto op =
        attention(query, key, value, scale_, false, bias).value().getDefiningOp<AttentionOp>();
    Tensor result = fuseAttention(b_, op, half);
    if (bias && !zeroRows_) {
      // The library gives zeros for a query that sees no key, where a plain softmax gives NaN.
      if (bias.rank() > 0) bias = unsqueeze(reduce(bias, Reduction::Max, bias.rank() - 1), -1);
      result = select(equal(bias, -kInfinity), std::numeric_limits<double>::quiet_NaN(), result);
    }
    return reshape(result, last_.getType().getShape());
  }

 private:
  // The op that makes the current value, if it has that name and nothing else uses that.
  mlir::Operation* take(llvm::StringRef name) {
    for (; at_.hasOneUse(); at_ = at_.getDefiningOp()->getOperand(0)) {
      auto same = at_.getDefiningOp<ReshapeOp>();
      if (!same || same.getOperand().getType() != same.getType()) return madeBy(at_, name);
    }
    return {};
  }

  bool moveTo(mlir::Value operand) {
    if (operand.getType() != at_.getType()) return false;
    at_ = operand;
    return true;
  }

  void takeMask() {
    if (auto* sum = take("add"); sum && moveTo(sum->getOperand(0))) {
      mask_ = sum->getOperand(1);
    } else if (auto* choice = take("select")) {
      hides_ = constantValue(b_(choice->getOperand(1))) == -kInfinity;
      if (!hides_ && constantValue(b_(choice->getOperand(2))) != -kInfinity) return;
      if (moveTo(hides_ ? choice->getOperand(2) : choice->getOperand(1)))
        mask_ = choice->getOperand(0);
    }
  }

  bool takeFactor() {
    auto scaleBy = [&](mlir::Value scores, mlir::Value factor, bool divides) {
      const std::optional<double> number = constantValue(b_(factor));
      if (!number || !moveTo(scores)) return false;
      scale_ = divides ? scale_ / *number : scale_ * *number;
      return true;
    };
    if (auto* op = take("div")) return scaleBy(op->getOperand(0), op->getOperand(1), true);
    auto* op = take("mul");
    return op && (scaleBy(op->getOperand(0), op->getOperand(1), false) ||
                  scaleBy(op->getOperand(1), op->getOperand(0), false));
  }

  Builder& b_;
  MatMulOp last_, first_;
  mlir::Value at_, mask_;
  double scale_ = 1;
  bool hides_ = false;  // a boolean mask is true for the pairs that do not count
  bool zeroRows_ = false;
};

}  // namespace

void findAttention(Pass& pass) {
  const Recipe& recipe = pass.recipe;
  if (!recipe.fusesAttention()) return;
  const auto trained = computedFrom(
      pass.body(), [&](StateOp state) { return state.getTrainable() && recipe.trains(); });
  Builder b(pass.b.getContext(), Builder::Broadcasts::Implicit);
  // Backwards, so that masks are still the values that `trained` knows.
  const auto products = llvm::to_vector(pass.body().getOps<MatMulOp>());
  for (MatMulOp op : llvm::reverse(products)) {
    pass.b.setLocation(op.getLoc());
    b.moveBefore(op);
    Matcher matcher(b, op);
    if (!matcher.match()) continue;
    // Half precision cannot tell a large mask from an infinite one.
    const mlir::Value mask = matcher.mask();
    if (mask && (recipe.isCuda() || (isFloat(typeOf(mask).getElement()) && trained.contains(mask))))
      continue;
    if (const Tensor fused = matcher.fuse(recipe.isCuda())) op.replaceAllUsesWith(fused.value());
  }
  for (CopyOp copy : pass.body().getOps<CopyOp>()) copy.replaceAllUsesWith(copy.getOperand());
  removeDeadOps(pass.body());
}

}  // namespace lockstep
