// Pools, and the other ops on sliding windows. Inputs are [..., channels, spatial axes], as PyTorch
// has them, and the work is done channels-last, as for convolutions.

#ifndef OPS_COMPOSITES_POOLING_H_
#define OPS_COMPOSITES_POOLING_H_

#include "ops/composites/axes.h"
#include "ops/core/builder.h"

namespace lockstep {

// Each list has a number for each spatial axis.
struct PoolWindow {
  Axes sizes, strides, padding, dilations;
  bool overhangs = false;  // as with ceil_mode

  int64_t places() const { return std::ssize(sizes); }
  int64_t span(int64_t i) const { return (sizes[i] - 1) * dilations[i] + 1; }
};

// Each maximum comes with its position among the spatial axes.
Tensors maxPool(const Tensor& input, const PoolWindow& window);
Tensors globalMaxPool(const Tensor& input, int64_t places);
Tensors adaptiveMaxPool(const Tensor& input, llvm::ArrayRef<Size> counts);
Tensor maxUnpool(const Tensor& input, const Tensor& positions, llvm::ArrayRef<Size> extents);

// A `divisor` that is not null takes the place of the number of elements.
Tensor averagePool(const Tensor& input, const PoolWindow& window, bool countsPadding,
                   const Tensor& divisor);
Tensor globalAveragePool(const Tensor& x, int64_t places);
Tensor adaptiveAveragePool(const Tensor& input, llvm::ArrayRef<Size> counts);

// [..., channels, height, width] to [..., channels * window, patches], and its transpose.
Tensor toPatches(const Tensor& input, const PoolWindow& window);
Tensor fromPatches(const Tensor& input, const PoolWindow& window, llvm::ArrayRef<Size> extents);

}  // namespace lockstep

#endif  // OPS_COMPOSITES_POOLING_H_
