// Gradients that the user wrote; see custom_gradient.td.

#ifndef OPS_CUSTOM_GRADIENT_H_
#define OPS_CUSTOM_GRADIENT_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/custom_gradient.h.inc"

namespace lockstep {

void addCustomGradientOps(GraphDialect& dialect);

Tensor incomingGradient(const Tensor& like);
llvm::SmallVector<Tensor> customGradient(llvm::ArrayRef<Tensor> values,
                                         llvm::ArrayRef<Tensor> incoming,
                                         llvm::ArrayRef<Tensor> inputs,
                                         llvm::ArrayRef<Tensor> gradients);

}  // namespace lockstep

#endif  // OPS_CUSTOM_GRADIENT_H_
