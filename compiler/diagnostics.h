// Prints the compiler's diagnostics as users read them:
//
//   model.py:41: error: cannot view ... (in module 'encoder.2')
//   note: use reshape(), which copies when it must

#ifndef COMPILER_DIAGNOSTICS_H_
#define COMPILER_DIAGNOSTICS_H_

#include "llvm/Support/raw_ostream.h"
#include "mlir/IR/Diagnostics.h"

namespace lockstep {

class DiagnosticPrinter : public mlir::ScopedDiagnosticHandler {
 public:
  // Diagnostics without a source line name `fallback`, the file being compiled. If that is empty,
  // they are only their messages, for a caller that raises them as its own.
  DiagnosticPrinter(mlir::MLIRContext* context, llvm::raw_ostream& out, std::string fallback);
};

}  // namespace lockstep

#endif  // COMPILER_DIAGNOSTICS_H_
