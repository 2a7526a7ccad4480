// Finds attention, as a product, a scale, masks, a softmax, dropout and a product, and gives it to
// the library. Those must be the only uses of its scores and weights.

#include <cmath>
#include <limits>
#include "ops/contraction_ops.h"
#include "ops/core/blocks.h"
#include "ops/generators.h"
#include "ops/normalization_ops.h"
#include "ops/patterns/attention_mask.h"
#include "ops/pointwise_ops.h"
#include "ops/precision.h"
#include "ops/view_ops.h"
#include "ops/views.h"

namespace lockstep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Keys or values, [batch, heads, places, width], before each head was repeated for its group.
Tensor beforeRepeating(const Tensor& x) {
  mlir::Operation* op = producerOf(x.value());
  if (llvm::isa<CopyOp, CastLikeOp>(op)) return beforeRepeating(x.builder()(op->getOperand(0)));
  const bool merges = llvm::isa<ReshapeOp>(op);
  auto repeats =
      merges ? op->getOperand(0).getDefiningOp<BroadcastOp>() : llvm::dyn_cast<BroadcastOp>(op);
  if (!repeats || repeats.getAxes() != llvm::ArrayRef<int64_t>(merges ? 2 : 1) ||
      !x.dim(1).isConstant())
    return x;
  const Tensor once = x.builder()(repeats.getOperand());
  if (!merges) return unsqueeze(once, 1);
  const bool fits = once.rank() == 4 && once.dim(0) == x.dim(0) && once.dim(1).isConstant() &&
                    once.shape().take_back(2) == x.shape().take_back(2);
  return fits ? once : x;
}

Tensor turned(const Tensor& x) {
  auto op = x.value().getDefiningOp<TransposeOp>();
  if (op && op.getOrder() == llvm::ArrayRef<int64_t>{0, 1, 3, 2})
    return x.builder()(op.getOperand());
  return swapAxes(x, -2, -1);
}

// Walks from the weights back to the first product.
class Matcher {
 public:
  Matcher(Builder& b, MatMulOp last) : b_(b), last_(last), at_(last.getLhs()) {}

  bool match() {
    takeDropout();
    auto softmax = take<SoftmaxOp>();
    if (!softmax || softmax.getLog() || softmax.getAxis() + 1 != softmax.getType().rank())
      return false;
    zeroRows_ = softmax.getMasked();
    at_ = softmax.getOperand();
    while (takeMask()) {
    }
    while (takeFactor()) {
    }
    first_ = take<MatMulOp>();
    return first_ && scale_ > 0 && std::isfinite(scale_);
  }

  // Null unless the shapes, the masks and the precision suit the library.
  Tensor fuse(const RewriteOptions& options) {
    const bool half = options.target.attentionInHalf;
    const mlir::Type chosen = half ? chosenPrecision(last_) : nullptr;
    const bool wanted =
        chosen ? isHalf(chosen) && options.mayFuseAttention : options.fusesAttention;
    const llvm::ArrayRef<Size> scores = first_.getType().getShape();
    auto fits = [](const Size& width) {
      return width.isConstant() && width.offset() > 0 && width.offset() <= kWidestHead;
    };
    if (!wanted || (half && chosenPrecision(first_) != chosen) ||
        (scores.size() != 3 && scores.size() != 4) || !first_.getType().getElement().isF32() ||
        !fits(b_(first_.getLhs()).dim(-1)) || !fits(b_(last_.getRhs()).dim(-1)) ||
        llvm::any_of(masks_,
                     [&](const ScoreMask& x) { return options.needsGradient(x.tensor.value()); }))
      return {};

    auto withHeads = [&](const Tensor& x) { return x.rank() == 3 ? unsqueeze(x, 1) : x; };
    Tensor key = withHeads(turned(b_(first_.getRhs())));
    Tensor value = withHeads(b_(last_.getRhs()));
    if (const Tensor keyOnce = beforeRepeating(key), valueOnce = beforeRepeating(value);
        keyOnce.dim(1) == valueOnce.dim(1)) {
      key = keyOnce;
      value = valueOnce;
    }
    StructuredMasks masks = findStructure(b_, masks_, scores);
    if (dropoutKey_) {
      masks.dropout = dropout_;
      masks.streams = randomStreams(dropoutKey_, scores.front(), product(scores.drop_front()));
    }
    const PrecisionScope scope(b_, half ? chosen : b_.getF32Type());
    auto [result, statistics] =
        fusedAttention(withHeads(b_(first_.getLhs())), key, value, scale_, masks);
    // The library gives zeros for a query that sees no key, where a plain softmax gives NaN.
    if (masks.mayHideAll && !zeroRows_) {
      result = select(unsqueeze(equal(statistics, -kInfinity), 3),
                      std::numeric_limits<double>::quiet_NaN(), result);
    }
    return reshape(result, last_.getType().getShape());
  }

 private:
  // The op that makes the current value, if it is an Op and nothing else uses that value.
  template <typename Op>
  Op take() {
    for (; at_.hasOneUse(); at_ = at_.getDefiningOp()->getOperand(0)) {
      mlir::Operation* op = producerOf(at_);
      if (!llvm::isa<ReshapeOp, CopyOp>(op) || op->getOperand(0).getType() != at_.getType())
        return llvm::dyn_cast<Op>(op);
    }
    return {};
  }

  bool moveTo(mlir::Value operand) {
    if (operand.getType() != at_.getType()) return false;
    at_ = operand;
    return true;
  }

  // As `dropout` in composites/activations.h writes it.
  void takeDropout() {
    auto choice = take<SelectOp>();
    auto kept = choice ? choice.getCondition().getDefiningOp<LessEqualOp>() : nullptr;
    auto scaled = choice ? choice.getChosen().getDefiningOp<MulOp>() : nullptr;
    if (!kept || !scaled || !scaled->hasOneUse() || constantValue(b_(choice.getOtherwise())) != 0 ||
        kept.getRhs().getType() != at_.getType())
      return;
    const double rate = constantValue(b_(kept.getLhs())).value_or(0);
    const double factor = constantValue(b_(scaled.getRhs())).value_or(0);
    const Tensor key = keyOfUniform(b_(kept.getRhs()));
    if (!key || rate <= 0 || std::abs(factor * (1 - rate) - 1) > 1e-6 || !moveTo(scaled.getLhs()))
      return;
    dropout_ = rate;
    dropoutKey_ = key;
  }

  bool takeMask() {
    using Kind = ScoreMask::Kind;
    auto maskBy = [&](Kind kind, mlir::Value scores, mlir::Value mask) {
      if (!moveTo(scores)) return false;
      masks_.push_back({kind, b_(mask)});
      return true;
    };
    if (auto sum = take<AddOp>()) return maskBy(Kind::Adds, sum.getLhs(), sum.getRhs());
    auto choice = take<SelectOp>();
    if (!choice) return false;
    if (constantValue(b_(choice.getChosen())) == -kInfinity)
      return maskBy(Kind::Hides, choice.getOtherwise(), choice.getCondition());
    return constantValue(b_(choice.getOtherwise())) == -kInfinity &&
           maskBy(Kind::Keeps, choice.getChosen(), choice.getCondition());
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
  mlir::Value at_;
  llvm::SmallVector<ScoreMask, 2> masks_;
  double scale_ = 1, dropout_ = 0;
  Tensor dropoutKey_;
  bool zeroRows_ = false;
};

}  // namespace

void MatMulOp::canonicalize(Builder& b, const RewriteOptions& options) {
  Matcher matcher(b, *this);
  if (const Tensor fused = matcher.match() ? matcher.fuse(options) : Tensor())
    replaceAllUsesWith(fused.value());
}

}  // namespace lockstep
