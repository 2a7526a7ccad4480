// Our own float32 approximations, for the functions where MLIR's are slow or lose subnormal
// numbers.

#ifndef COMPILER_CODEGEN_CPU_APPROXIMATIONS_H_
#define COMPILER_CODEGEN_CPU_APPROXIMATIONS_H_

#include "mlir/IR/Operation.h"

namespace lockstep::cpu {

// Replaces each erf, exp and tanh in `kernel` by arithmetic, and prepares each log for MLIR's
// polynomial. All must be of float32 scalars or vectors.
void approximateFunctions(mlir::Operation* kernel);

}  // namespace lockstep::cpu

#endif  // COMPILER_CODEGEN_CPU_APPROXIMATIONS_H_
