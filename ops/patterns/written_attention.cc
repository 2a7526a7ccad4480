// Finds attention that was written out as a product, a scale, a mask, a softmax and a product, and
// gives it to the library too. It must be the only use of its scores and weights.

#include <cmath>
#include <limits>
#include "ops/attention.h"
#include "ops/contraction_ops.h"
#include "ops/generators.h"
#include "ops/normalization_ops.h"
#include "ops/pointwise_ops.h"
#include "ops/precision.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"
#include "ops/views.h"

namespace lockstep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Walks from the weights back to the first product.
class Matcher {
 public:
  Matcher(Builder& b, MatMulOp last) : b_(b), last_(last), at_(last.getLhs()) {}

  bool match() {
    auto softmax = take<SoftmaxOp>();
    if (!softmax || softmax.getLog() || softmax.getAxis() + 1 != softmax.getType().rank())
      return false;
    zeroRows_ = softmax.getMasked();
    at_ = softmax.getOperand();
    takeMask();
    while (takeFactor()) {
    }
    first_ = take<MatMulOp>();
    return first_ && scale_ > 0 && std::isfinite(scale_);
  }

  mlir::Value mask() const { return mask_; }

  // Null unless the shapes and the precision suit the library.
  Tensor fuse(bool half) {
    if (half && (keepsFloat32(first_) || keepsFloat32(last_))) return {};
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
    Tensor result = fusedAttention(query, key, value, scale_, /*causal=*/false, bias, half);
    if (bias && !zeroRows_) {
      // The library gives zeros for a query that sees no key, where a plain softmax gives NaN.
      if (bias.rank() > 0) bias = unsqueeze(reduce(bias, Reduction::Max, bias.rank() - 1), -1);
      result = select(equal(bias, -kInfinity), std::numeric_limits<double>::quiet_NaN(), result);
    }
    return reshape(result, last_.getType().getShape());
  }

 private:
  // The op that makes the current value, if it is an Op and nothing else uses that value.
  template <typename Op>
  Op take() {
    for (; at_.hasOneUse(); at_ = at_.getDefiningOp()->getOperand(0)) {
      auto same = at_.getDefiningOp<ReshapeOp>();
      if (!same || same.getOperand().getType() != same.getType()) return at_.getDefiningOp<Op>();
    }
    return {};
  }

  bool moveTo(mlir::Value operand) {
    if (operand.getType() != at_.getType()) return false;
    at_ = operand;
    return true;
  }

  void takeMask() {
    if (auto sum = take<AddOp>(); sum && moveTo(sum->getOperand(0))) {
      mask_ = sum->getOperand(1);
    } else if (auto choice = take<SelectOp>()) {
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
    if (auto op = take<DivOp>()) return scaleBy(op->getOperand(0), op->getOperand(1), true);
    auto op = take<MulOp>();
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

void MatMulOp::canonicalize(Builder& b, const RewriteOptions& options) {
  Matcher matcher(b, *this);
  if (!options.fusesAttention || !matcher.match()) return;
  // Half precision cannot tell a large mask from an infinite one.
  const bool half = options.target.attentionInHalf;
  if (matcher.mask() && (half || options.needsGradient(matcher.mask()))) return;
  if (const Tensor fused = matcher.fuse(half)) replaceAllUsesWith(fused.value());
}

}  // namespace lockstep
