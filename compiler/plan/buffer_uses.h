// What each buffer of a finished program holds, for reports on memory.

#ifndef COMPILER_PLAN_BUFFER_USES_H_
#define COMPILER_PLAN_BUFFER_USES_H_

#include "ops/program.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep {

// Values that are not in the map are activations.
llvm::DenseMap<mlir::Value, plan::Use> findUses(ProgramOp program);

}  // namespace lockstep

#endif  // COMPILER_PLAN_BUFFER_USES_H_
