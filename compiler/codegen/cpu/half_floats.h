// Conversions to and from half precision as integer arithmetic, which any processor does in vectors
// and without a support library.

#ifndef COMPILER_CODEGEN_CPU_HALF_FLOATS_H_
#define COMPILER_CODEGEN_CPU_HALF_FLOATS_H_

#include "ops/kernel/kernel.h"

namespace lockstep::cpu {

void expandHalfFloats(kernel::FuncOp kernel);

}  // namespace lockstep::cpu

#endif  // COMPILER_CODEGEN_CPU_HALF_FLOATS_H_
