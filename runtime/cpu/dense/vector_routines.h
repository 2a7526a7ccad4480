// The Routines, for vectors of any width. Only the files that define a set include this.

#ifndef RUNTIME_CPU_DENSE_VECTOR_ROUTINES_H_
#define RUNTIME_CPU_DENSE_VECTOR_ROUTINES_H_

#include "runtime/cpu/dense/routines.h"
#include "runtime/cpu/dense/vector_depthwise.h"
#include "runtime/cpu/dense/vector_products.h"
#include "runtime/cpu/dense/vector_softmax.h"
#include "runtime/cpu/dense/vector_winograd.h"

namespace lockstep::runtime::dense {

// `Set` has kLanes, and kVectors, the width of a tile.
template <typename Set>
constexpr Routines RoutinesFor(const char* name) noexcept {
  using Products = VectorProducts<Set>;
  using Winograd = VectorWinograd<Set>;
  return {.name = name,
          .lanes = Set::kLanes,
          .panel = Products::kPanel,
          .multiply = Products::Multiply,
          .pack_panels = Products::PackPanels,
          .pack_slivers = Products::PackSlivers,
          .transpose = Products::Transpose,
          .copy_pieces = Products::CopyPieces,
          .softmax = VectorSoftmax<Set>::Softmax,
          .softmax_gradient = VectorSoftmax<Set>::SoftmaxGradient,
          .spread_input = Winograd::template Spread<4, Winograd::InputRule>,
          .spread_gradient = Winograd::template Spread<2, Winograd::GradientRule>,
          .spread_filter = Winograd::SpreadFilter,
          .gather_output = Winograd::GatherOutput,
          .gather_filter = Winograd::GatherFilter,
          .sum_products = VectorDepthwise<Set>::SumProducts,
          .add_products = VectorDepthwise<Set>::AddProducts};
}

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_CPU_DENSE_VECTOR_ROUTINES_H_
