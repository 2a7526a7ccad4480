// Normalisation layers. Those with channels take them last.

#ifndef OPS_COMPOSITES_NORMS_H_
#define OPS_COMPOSITES_NORMS_H_

#include <optional>
#include "ops/composites/axes.h"
#include "ops/core/builder.h"

namespace lockstep {

// Either may be null. They apply to the last axes.
struct Affine {
  Tensor weight, bias;
};

struct Statistics {
  Tensor mean, variance;
};

struct NormResult {
  Tensor value;
  Statistics statistics;  // of the input, without the normalised axes
};

// By statistics that are given, and get no gradient.
Tensor normWith(const Tensor& x, const Statistics& statistics, const Affine& affine,
                double epsilon);

// By the input's own statistics over `axes`. In evaluation, `running` takes their place.
NormResult normOver(const Tensor& x, llvm::ArrayRef<int64_t> axes, const Affine& affine,
                    double epsilon, const std::optional<Statistics>& running = {});

// The running statistics after a step that saw `count` values. The variance of one counts as 0.
Statistics movedStatistics(const Statistics& running, const Statistics& seen, const Size& count,
                           const Tensor& momentum);

// `x` is [batch, ..., channels].
NormResult groupNorm(const Tensor& x, int64_t groups, const Affine& affine, double epsilon);

Tensor rmsNorm(const Tensor& x, llvm::ArrayRef<int64_t> axes, const Affine& affine, double epsilon);

// The weight, and the norms over `axes`.
Tensors weightNorm(const Tensor& direction, const Tensor& length, llvm::ArrayRef<int64_t> axes);

}  // namespace lockstep

#endif  // OPS_COMPOSITES_NORMS_H_
