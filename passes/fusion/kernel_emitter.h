// Writes the kernel for one fusion, by asking each op in it for the element that is wanted.
//
// Every result is computed on demand, back to the fusion's operands; views only change the index on
// the way. Reductions that depend on each other become successive loops over the middle axis.

#ifndef PASSES_FUSION_KERNEL_EMITTER_H_
#define PASSES_FUSION_KERNEL_EMITTER_H_

#include "mlir/IR/OwningOpRef.h"
#include "ops/fusion.h"
#include "ops/kernel/kernel.h"

namespace lockstep {

// The fusion's sizes must already be in terms of `parameters`. The kernel is not in any block, and
// its check number i belongs to the op checks[i].
mlir::OwningOpRef<kernel::FuncOp> emitKernel(FusionOp fusion, const Shape& parameters,
                                             llvm::SmallVectorImpl<Checking>& checks);

}  // namespace lockstep

#endif  // PASSES_FUSION_KERNEL_EMITTER_H_
