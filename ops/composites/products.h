// Products of matrices and of vectors.

#ifndef OPS_COMPOSITES_PRODUCTS_H_
#define OPS_COMPOSITES_PRODUCTS_H_

#include "ops/core/builder.h"

namespace lockstep {

// As torch.matmul, where either may be a vector.
Tensor multiply(const Tensor& a, const Tensor& b);

// The bias may be null. Under autocast, the sum has the product's precision.
Tensor plusBias(const Tensor& product, const Tensor& bias);
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

Tensor kronecker(const Tensor& a, const Tensor& b);
Tensor cross(const Tensor& a, const Tensor& b, int64_t axis);

}  // namespace lockstep

#endif  // OPS_COMPOSITES_PRODUCTS_H_
