#ifndef COMPILER_CODEGEN_CPU_COMPARISONS_H_
#define COMPILER_CODEGEN_CPU_COMPARISONS_H_

#include "mlir/IR/Operation.h"

namespace lockstep::cpu {

// Compares an index with a vector in 32 bits a lane, not 64, wherever the result is the same.
void narrowComparisons(mlir::Operation* kernel);

}  // namespace lockstep::cpu

#endif  // COMPILER_CODEGEN_CPU_COMPARISONS_H_
