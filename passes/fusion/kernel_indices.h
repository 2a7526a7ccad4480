// Removes divisions from a kernel's addresses.
//
// A kernel starts with as few loops as possible, and reads through broadcasts and transposes divide
// their indices. Where an index is divided by a factor of its extent, the loop becomes two, and the
// quotient and the remainder become plain indices. So each kernel gets just the loops that its
// reads need, and the innermost stays as long as it can be.

#ifndef PASSES_FUSION_KERNEL_INDICES_H_
#define PASSES_FUSION_KERNEL_INDICES_H_

#include "ops/kernel/kernel.h"

namespace lockstep {

// Also drops the conditions that the loops' bounds settle, and names the symbols i0, r0, v0, ... in
// order, so that equal kernels are spelled alike.
void simplifyIndices(kernel::FuncOp kernel);

}  // namespace lockstep

#endif  // PASSES_FUSION_KERNEL_INDICES_H_
