// The arithmetic of GELU's two forms, which pointwise.td's ops use.

#ifndef OPS_GELU_H_
#define OPS_GELU_H_

#include <numbers>

#include "ops/core/interfaces.h"

namespace lockstep {

// GELU with tanh is x * (1 + tanh(x * (kGeluLinear + kGeluCubic * x * x))) / 2.
inline constexpr double kGeluLinear = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;
// The other is x * (1 + erf(x * kErfGeluScale)) / 2.
inline constexpr double kErfGeluScale = std::numbers::sqrt2 / 2;

// Scalar code for a value, and for a gradient `g` times the slope.
mlir::Value emitGelu(Emitter& e, mlir::Value x);
mlir::Value emitGeluGradient(Emitter& e, mlir::Value g, mlir::Value x);
// These two are as exact as float32, and no more.
mlir::Value emitErfGelu(Emitter& e, mlir::Value x);
mlir::Value emitErfGeluGradient(Emitter& e, mlir::Value g, mlir::Value x);

// The second derivatives.
Tensor geluCurvature(const Tensor& x);
Tensor erfGeluCurvature(const Tensor& x);

}  // namespace lockstep

#endif  // OPS_GELU_H_
