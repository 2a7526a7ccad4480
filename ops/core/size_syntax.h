// Reads sizes, shapes and conditions as Spelling::Mlir writes them.

#ifndef OPS_CORE_SIZE_SYNTAX_H_
#define OPS_CORE_SIZE_SYNTAX_H_

#include "mlir/IR/OpImplementation.h"
#include "ops/size/size.h"

namespace lockstep {

mlir::ParseResult parseSize(mlir::AsmParser& parser, Size& size);
// [a, b, ...]
mlir::ParseResult parseShape(mlir::AsmParser& parser, Shape& shape);
// A SizeAttr, ShapeAttr or ConditionAttr, whichever comes, and the `>` after it.
mlir::ParseResult parseBracketed(mlir::AsmParser& parser, mlir::Attribute& attribute);

}  // namespace lockstep

#endif  // OPS_CORE_SIZE_SYNTAX_H_
