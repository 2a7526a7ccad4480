// Losses. A mean is a sum over a sum, so both can be taken across ranks.

#include <numbers>

#include "compiler/import/arithmetic.h"
#include "compiler/import/axes.h"
#include "compiler/import/op_table.h"

#include "ops/generators.h"
#include "ops/indexing.h"
#include "ops/normalization.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep::pt2 {
namespace {

// PyTorch's numbers for `reduction`.
enum : uint8_t { kNone, kMean, kSum };

Tensor total(const Tensor& x) { return sum(x, allAxes(x)); }

Tensor reduced(Call& c, const Tensor& losses) {
  const int64_t reduction = c.integer("reduction", kMean);
  if (reduction == kNone) return losses;
  return reduction == kSum ? total(losses) : mean(losses, allAxes(losses));
}

void addLoss(OpTable& table, llvm::StringRef names, Tensor (*losses)(Call&)) {
  table.add(names, [losses](Call& c) { return reduced(c, losses(c)); });
}

Tensor weighted(Call& c, const Tensor& x) { return c.has("weight") ? x * c.operand("weight") : x; }

// ------------------------------------------------------------------------------- classification

Tensor classesLast(const Tensor& x) { return x.rank() > 1 ? moveAxis(x, 1, -1) : x; }

Tensor labelsFor(Call& c, const Tensor& scores) {
  const Tensor labels = c.operandAs("target", c.builder().getI64Type());
  return scores.rank() == 1 ? reshape(labels, {}) : labels;
}

// The loss, and the sum of the weights of the rows that count.
Tensors negativeLogLikelihood(Call& c, const Tensor& logits, double smoothing) {
  const Tensor given = labelsFor(c, logits);
  const Tensor ignored = equal(given, sizeLike(given, c.size("ignore_index", -100)));
  const Tensor labels = checked(select(ignored, 0, given), 0, logits.dim(-1), "label");
  Tensor losses = -gather(logits, labels, -1, logits.rank() - 1);
  Tensor weights = fullLike(losses, 1);
  if (c.has("weight")) {
    weights = gather(c.operand("weight"), labels, 0);
    losses = losses * weights;
  }
  if (smoothing > 0) losses = losses * (1 - smoothing) - mean(weighted(c, logits), -1) * smoothing;
  losses = select(ignored, 0, losses);

  const int64_t reduction = c.integer("reduction", kMean);
  if (reduction == kNone) return {c.withUnsureLayout(losses), scalar(c.builder(), c.element(), 0)};
  const Tensor lost = total(losses);
  const Tensor count = total(select(ignored, 0, weights));
  return {reduction == kSum ? lost : lost / count, count};
}

Tensor crossEntropy(Call& c) {
  const Tensor logits = logSoftmax(classesLast(c.first()), -1);
  const double smoothing = c.real("label_smoothing", 0);
  if (!isFloat(c.tensor("target").element())) return negativeLogLikelihood(c, logits, smoothing)[0];
  Tensor target = classesLast(c.operand("target"));
  if (smoothing > 0)
    target = target * (1 - smoothing) + smoothing / sizeLike(target, target.dim(-1));
  return reduced(c, -sum(weighted(c, logits * target), -1));
}

// PyTorch bounds the logarithms and the slope separately, so that probabilities of 0 and 1 train.
Tensor binaryCrossEntropy(Call& c) {
  const Tensor p = c.first();
  const Tensor target = c.operand("target");
  auto isProbability = [](const Tensor& x) { return lessEqual(0, x) & lessEqual(x, 1); };
  c.context().check(isProbability(p),
                    "binary_cross_entropy was given an input outside [0, 1]; for logits, use "
                    "binary_cross_entropy_with_logits");
  c.context().check(isProbability(target),
                    "binary_cross_entropy was given a target outside [0, 1]; scale or correct the "
                    "labels");
  const Tensor losses = (target - 1) * atLeast(log1p(-p), -100) - target * atLeast(log(p), -100);
  const Tensor result = withSlopes(
      losses, {{p, (p - target) / atLeast((1 - p) * p, 1e-12)}, {target, log1p(-p) - log(p)}});
  return c.withUnsureLayout(weighted(c, result), /*elementwise=*/true);
}

// Its slope is stated, since the terms' own slopes cancel where the prediction is good.
Tensor binaryCrossEntropyWithLogits(Call& c) {
  const Tensor x = c.first();
  const Tensor target = c.operand("target");
  const Tensor positive = c.has("pos_weight") ? c.operand("pos_weight") * target : target;
  const Tensor factor = c.has("pos_weight") ? positive + (1 - target) : fullLike(x, 1);
  const Tensor fixed = detach(x);
  const Tensor losses = (1 - target) * fixed - logSigmoid(fixed) * factor;
  return weighted(c, straightThrough(losses, losses + x * detach(factor * sigmoid(x) - positive)));
}

Tensor divergence(Call& c) {
  const Tensor target = c.operand("target");
  if (c.flag("log_target")) return exp(target) * (target - c.first());
  return xLogY(target, target) - target * c.first();
}

Tensor multiMargin(Call& c) {
  const Tensor x = c.selfWithAxis();
  const Tensor labels =
      checked(reshape(c.tensor("target"), x.shape().drop_back()), 0, x.dim(-1), "label");
  const Tensor own = unsqueeze(gather(x, labels, -1, x.rank() - 1), -1);
  const Tensor shortfall = power(relu(x - own + c.real("margin", 1)), c.real("p", 1));
  const Tensor isOwn = equal(unsqueeze(labels, -1), iota(c.builder(), x.dim(-1)));
  Tensor losses = mean(select(isOwn, 0, shortfall), -1);
  if (c.has("weight")) losses = losses * gather(flat(c.operand("weight")), labels, 0);
  return reshape(losses, c.tensor("target").shape());
}

// ---------------------------------------------------------------------- regression and distance

Tensor error(Call& c) { return c.first() - c.operand("target"); }

// Quadratic up to `width`, where its slope reaches 1.
Tensor smoothAbs(const Tensor& x, double width) {
  if (width == 0) return abs(x);
  const Tensor near = less(abs(x), width);
  return withSlopes(select(near, x * x * (0.5 / width), abs(x) - width / 2),
                    {{x, select(near, x / width, sign(x))}});
}

Tensor poisson(Call& c) {
  const Tensor x = c.first();
  const Tensor target = c.operand("target");
  const Tensor losses =
      c.flag("log_input") ? exp(x) - target * x : x - target * log(x + c.real("eps"));
  if (!c.flag("full")) return losses;
  // Stirling's approximation of log(target!).
  const Tensor small = lessEqual(target, 1);
  const Tensor n = select(small, 1, target);
  return losses + select(small, 0, n * log(n) - n + log(n * (2 * std::numbers::pi)) * 0.5);
}

Tensor hingeEmbedding(Call& c) {
  const Tensor target = c.tensor("target");
  return select(notEqual(target, 1), atLeast(c.real("margin", 1) - c.first(), 0), 0) +
         select(notEqual(target, -1), c.first(), 0);
}

Tensor cosineEmbedding(Call& c) {
  const Tensor a = c.operand("input1");
  const Tensor b = c.operand("input2");
  const Tensor target = c.tensor("target");
  const Tensor cosine = sum(a * b, -1) / sqrt((sum(a * a, -1) + 1e-12) * (sum(b * b, -1) + 1e-12));
  return select(equal(target, 1), 1 - cosine,
                select(equal(target, -1), atLeast(cosine - c.real("margin", 0), 0), 0));
}

Tensor tripletMargin(Call& c) {
  auto distance = [&](llvm::StringRef from, llvm::StringRef to) {
    return vectorNorm(c.operand(from) - c.operand(to) + c.real("eps", 1e-6), c.real("p", 2), -1);
  };
  Tensor far = distance("anchor", "negative");
  if (c.flag("swap")) far = minimum(far, distance("positive", "negative"));
  return atLeast(distance("anchor", "positive") + c.real("margin", 1) - far, 0);
}

}  // namespace

void addLossRules(OpTable& table) {
  table.add("cross_entropy_loss", crossEntropy);
  table.add("nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward",
            [](Call& c) { return negativeLogLikelihood(c, classesLast(c.self()), 0); });
  addLoss(table, "binary_cross_entropy", binaryCrossEntropy);
  addLoss(table, "binary_cross_entropy_with_logits", binaryCrossEntropyWithLogits);
  addLoss(table, "kl_div", divergence);
  addLoss(table, "multi_margin_loss", multiMargin);
  addLoss(table, "soft_margin_loss",
          [](Call& c) { return -logSigmoid(c.first() * c.operand("target")); });

  addLoss(table, "mse_loss", [](Call& c) { return power(error(c), 2); });
  addLoss(table, "l1_loss", [](Call& c) { return abs(error(c)); });
  addLoss(table, "smooth_l1_loss", [](Call& c) { return smoothAbs(error(c), c.real("beta", 1)); });
  addLoss(table, "huber_loss",
          [](Call& c) { return smoothAbs(error(c), c.real("delta", 1)) * c.real("delta", 1); });
  addLoss(table, "poisson_nll_loss", poisson);
  addLoss(table, "margin_ranking_loss", [](Call& c) {
    const Tensor lead = (c.operand("input1") - c.operand("input2")) * c.operand("target");
    return atLeast(c.real("margin", 0) - lead, 0);
  });
  addLoss(table, "hinge_embedding_loss", hingeEmbedding);
  addLoss(table, "cosine_embedding_loss", cosineEmbedding);
  addLoss(table, "triplet_margin_loss", tripletMargin);
}

}  // namespace lockstep::pt2
