// Activation functions and dropout.

#ifndef OPS_COMPOSITES_ACTIVATIONS_H_
#define OPS_COMPOSITES_ACTIVATIONS_H_

#include "ops/core/builder.h"
#include "ops/pointwise.h"

namespace lockstep {

// Unlike `clamp`, it passes no gradient at its bounds.
Tensor hardTanh(const Tensor& x, double lower, double upper);
Tensor hardSigmoid(const Tensor& x);
Tensor leakyRelu(const Tensor& x, const Operand& slope);
Tensor elu(const Tensor& x, double alpha, double scale, double inputScale);
Tensor selu(const Tensor& x);
Tensor softplus(const Tensor& x, double beta, double threshold);
Tensor gelu(const Tensor& x, bool approximate);
Tensor softShrink(const Tensor& x, double width);

// Draws numbers from [0, 1).
using Uniform = llvm::function_ref<Tensor(TensorType)>;

// Whether to keep each element, or with `channels` each channel of each row.
Tensor dropoutMask(const Tensor& x, double p, bool channels, Uniform uniform);
// In training, zeroes what is not `kept` and scales the rest up.
Tensor maskedDropout(const Tensor& x, const Tensor& kept, double p);
Tensor dropout(const Tensor& x, double p, Uniform uniform);
// Drops to SELU's lower limit, then restores the mean and the variance.
Tensor alphaDropout(const Tensor& x, const Tensor& kept, double p);

}  // namespace lockstep

#endif  // OPS_COMPOSITES_ACTIVATIONS_H_
