// Matrix products and convolutions; see contractions.td.

#ifndef OPS_CONTRACTIONS_H_
#define OPS_CONTRACTIONS_H_

#include "ops/core/builder.h"

namespace lockstep {

void addContractionOps(GraphDialect& dialect);

// Both have at least two axes. The axes before the last two broadcast.
Tensor matmul(const Tensor& a, const Tensor& b);

// One entry for each spatial axis. Padding is zeros on both sides.
struct ConvolutionWindow {
  Axes strides, padding, dilations;
  int64_t groups = 1;
};

// Tensors are in PyTorch's order: [batch, channels, places...].
Tensor convolution(const Tensor& input, const Tensor& filter, const ConvolutionWindow& window);
// The transpose of a convolution with `filter` whose input had the spatial extents `places`.
Tensor transposedConvolution(const Tensor& x, const Tensor& filter, llvm::ArrayRef<Size> places,
                             const ConvolutionWindow& window);

}  // namespace lockstep

#endif  // OPS_CONTRACTIONS_H_
