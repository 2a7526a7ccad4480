#include "ops/composites/norms.h"

#include "ops/composites/arithmetic.h"
#include "ops/generators.h"
#include "ops/normalization.h"
#include "ops/program.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep {
namespace {

Tensor scaleAndShift(const Affine& affine, Tensor x) {
  if (affine.weight) x = x * affine.weight;
  return affine.bias ? x + affine.bias : x;
}

Tensor standardized(const Tensor& x, const Statistics& statistics, double epsilon) {
  return (x - detach(statistics.mean)) * rsqrt(detach(statistics.variance) + epsilon);
}

}  // namespace

Tensor normWith(const Tensor& x, const Statistics& statistics, const Affine& affine,
                double epsilon) {
  return scaleAndShift(affine, standardized(x, statistics, epsilon));
}

NormResult normOver(const Tensor& x, llvm::ArrayRef<int64_t> axes, const Affine& affine,
                    double epsilon, const std::optional<Statistics>& running) {
  const Normalized own = normalize(x, axes, epsilon);
  const Tensor y = running ? ifTraining(own.value, standardized(x, *running, epsilon)) : own.value;
  return {scaleAndShift(affine, y), {own.mean, own.variance}};
}

Statistics movedStatistics(const Statistics& running, const Statistics& seen, const Size& count,
                           const Tensor& momentum) {
  auto move = [&](const Tensor& old, const Tensor& now) {
    return ifTraining(detach(old * (1 - momentum) + now * momentum), old);
  };
  const Tensor unbiased =
      seen.variance * sizeLike(seen.variance, count) / sizeLike(seen.variance, max(count - 1, 1));
  return {move(running.mean, seen.mean), move(running.variance, unbiased)};
}

NormResult groupNorm(const Tensor& x, int64_t groups, const Affine& affine, double epsilon) {
  Axes axes = axisRange(1, x.rank() - 1);
  axes.push_back(x.rank());
  const Normalized y =
      normalize(unflatten(x, -1, {groups, floorDiv(x.dim(-1), groups)}), axes, epsilon);
  return {scaleAndShift(affine, reshape(y.value, x.shape())), {y.mean, y.variance}};
}

Tensor rmsNorm(const Tensor& x, llvm::ArrayRef<int64_t> axes, const Affine& affine,
               double epsilon) {
  return scaleAndShift(affine, x * keepAxes(rsqrt(mean(x * x, axes) + epsilon), x, axes));
}

Tensors weightNorm(const Tensor& direction, const Tensor& length, llvm::ArrayRef<int64_t> axes) {
  const Tensor norms = keepAxes(vectorNorm(direction, 2, axes), direction, axes);
  return {direction * (length / norms), norms};
}

}  // namespace lockstep
