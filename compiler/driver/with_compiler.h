#ifndef COMPILER_DRIVER_WITH_COMPILER_H_
#define COMPILER_DRIVER_WITH_COMPILER_H_

#include "absl/status/status.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/raw_ostream.h"
#include "mlir/IR/MLIRContext.h"

namespace lockstep::driver {

// Runs `work` where the compiler can: with its dialects, and on a deep stack. Diagnostics go to
// `out`, and name `file` if they have no line. If `work` returns false, the error has no message of
// its own. If memory runs out inside LLVM, the process prints that and exits.
absl::Status withCompiler(llvm::raw_ostream& out, const std::string& file,
                          llvm::function_ref<bool(mlir::MLIRContext&)> work);

}  // namespace lockstep::driver

#endif  // COMPILER_DRIVER_WITH_COMPILER_H_
