// The one syntax that all of Lockstep's ops share:
//
//   %y = ls.slice %x {axis = 1, start = <t - 1>, step = 1} : f32[n, t] -> f32[n, 1]
//
// Operand types are left out when they all equal the first result's. Sizes, shapes and conditions
// stand in angle brackets. A region follows the types, after `do`.

#ifndef OPS_CORE_SYNTAX_H_
#define OPS_CORE_SYNTAX_H_

#include "mlir/IR/OpImplementation.h"

namespace lockstep {

mlir::ParseResult parseOp(mlir::OpAsmParser& parser, mlir::OperationState& state);
void printOp(mlir::OpAsmPrinter& printer, mlir::Operation* op);

}  // namespace lockstep

#endif  // OPS_CORE_SYNTAX_H_
