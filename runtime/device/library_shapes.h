// The MatMul and Convolution commands of plan.fbs, with numbers in place of size expressions.
// A shape is all that a library needs to choose an algorithm, so it is also the key of its cache.

#ifndef RUNTIME_DEVICE_LIBRARY_SHAPES_H_
#define RUNTIME_DEVICE_LIBRARY_SHAPES_H_

#include <cstdint>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

using Dims = absl::InlinedVector<int64_t, 5>;

struct MatMulShape {
  plan::DType dtype = plan::DType::F32;
  Dims batch;
  int64_t m = 0, n = 0, k = 0;
  Dims a_strides, b_strides;  // in elements: the batch's, then a row's and a column's

  bool operator==(const MatMulShape&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const MatMulShape& s) {
    return Hash::combine(std::move(hash), s.dtype, s.batch, s.m, s.n, s.k, s.a_strides,
                         s.b_strides);
  }
};

struct ConvolutionShape {
  plan::ConvolutionKind kind = plan::ConvolutionKind::Forward;
  plan::DType dtype = plan::DType::F32;
  Dims input;   // [batch, spatial..., channels]
  Dims filter;  // [output channels, input channels / groups, window...]
  Dims output;  // [batch, spatial..., channels]
  Dims strides, padding, dilations;
  int64_t groups = 1;

  bool operator==(const ConvolutionShape&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const ConvolutionShape& s) {
    return Hash::combine(std::move(hash), s.kind, s.dtype, s.input, s.filter, s.output, s.strides,
                         s.padding, s.dilations, s.groups);
  }
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DEVICE_LIBRARY_SHAPES_H_
