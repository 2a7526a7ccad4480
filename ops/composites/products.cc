#include "ops/composites/products.h"

#include "ops/composites/axes.h"
#include "ops/contractions.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/precision.h"
#include "ops/views.h"

namespace lockstep {

Tensor multiply(const Tensor& a, const Tensor& b) {
  if (b.rank() == 1) return squeeze(multiply(a, unsqueeze(b, 1)), -1);
  return a.rank() == 1 ? squeeze(matmul(unsqueeze(a, 0), b), -2) : matmul(a, b);
}

Tensor plusBias(const Tensor& product, const Tensor& bias) {
  return bias ? castLike(product + bias, product) : product;
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return plusBias(multiply(x, swapAxes(weight, 0, -1)), bias);
}

// Each axis of `a` is followed by that of `b`, and the two merge.
Tensor kronecker(const Tensor& a, const Tensor& b) {
  Shape outer;
  Shape inner;
  Shape merged;
  for (int64_t axis = -std::max(a.rank(), b.rank()); axis < 0; ++axis) {
    auto extent = [&](const Tensor& x) { return axis >= -x.rank() ? x.dim(axis) : Size(1); };
    outer.append({extent(a), 1});
    inner.append({1, extent(b)});
    merged.push_back(extent(a) * extent(b));
  }
  return reshape(reshape(a, outer) * reshape(b, inner), merged);
}

Tensor cross(const Tensor& a, const Tensor& b, int64_t axis) {
  const Shape shape = broadcastShape(a.shape(), b.shape());
  auto part = [&](const Tensor& x, int64_t i) {
    return slice(broadcastTo(x, shape), axis, i % 3, 1);
  };
  Tensors parts;
  for (int64_t i = 1; i <= 3; ++i)
    parts.push_back(part(a, i) * part(b, i + 1) - part(a, i + 1) * part(b, i));
  return concatenate(parts, axis);
}

}  // namespace lockstep
