// Gradients that the user wrote; see custom_gradient.td.

#ifndef OPS_CUSTOM_GRADIENT_H_
#define OPS_CUSTOM_GRADIENT_H_

#include "ops/core/builder.h"

namespace lockstep {

void addCustomGradientOps(GraphDialect& dialect);

Tensor incomingGradient(const Tensor& like);
llvm::SmallVector<Tensor> customGradient(llvm::ArrayRef<Tensor> values,
                                         llvm::ArrayRef<Tensor> incoming,
                                         llvm::ArrayRef<Tensor> inputs,
                                         llvm::ArrayRef<Tensor> gradients);

// Once no more gradients will be taken: leaves of each ls.custom_gradient only its values.
void removeCustomGradients(Builder& b, mlir::Block& block);

}  // namespace lockstep

#endif  // OPS_CUSTOM_GRADIENT_H_
