// A module as text that parses back.

#ifndef COMPILER_PRINTING_H_
#define COMPILER_PRINTING_H_

#include <string>

#include "mlir/IR/BuiltinOps.h"

namespace lockstep {

// With every source location in full. A plan stores this.
std::string printModule(mlir::ModuleOp module);

// For people to read. Locations are aliases, which the end of the text defines with short paths.
// The ops within a kernel have none: its launch says where it came from.
std::string printDump(mlir::ModuleOp module);

}  // namespace lockstep

#endif  // COMPILER_PRINTING_H_
