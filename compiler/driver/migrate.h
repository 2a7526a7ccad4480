// Reads IR text of this release or an earlier one. A plan holds such text, so all that is known
// about earlier syntax is here.

#ifndef COMPILER_DRIVER_MIGRATE_H_
#define COMPILER_DRIVER_MIGRATE_H_

#include <string>
#include <string_view>

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace lockstep::driver {

// The module in today's form, verified. Null after an error has been reported.
mlir::OwningOpRef<mlir::ModuleOp> parseAndMigrate(std::string_view text, const std::string& file,
                                                  mlir::MLIRContext& context);

// Whether an earlier release had a pass of this name, which today's has not.
bool isFormerPass(llvm::StringRef name);

}  // namespace lockstep::driver

#endif  // COMPILER_DRIVER_MIGRATE_H_
