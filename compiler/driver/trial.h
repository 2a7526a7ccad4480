// A compilation that only serves to predict memory.

#ifndef COMPILER_DRIVER_TRIAL_H_
#define COMPILER_DRIVER_TRIAL_H_

#include "compiler/pipeline.h"

namespace lockstep::driver {

// Compiles a copy of the model as far as its commands, or until `observe` fails. It gives no
// warnings, which the real compilation will. Null after an error, which is reported unless it is
// `silent`.
std::optional<flatbuffers::DetachedBuffer> compileForTrial(
    const Model& model, const Recipe& recipe, bool silent = false,
    llvm::function_ref<mlir::LogicalResult(mlir::ModuleOp, llvm::StringRef stage)> observe = {});

}  // namespace lockstep::driver

#endif  // COMPILER_DRIVER_TRIAL_H_
