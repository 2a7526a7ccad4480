// Recognising the ops whose classes stay inside their families, such as the pointwise ones.

#ifndef OPS_MATCHING_H_
#define OPS_MATCHING_H_

#include "mlir/IR/Operation.h"

namespace lockstep {

// Whether the op's name is ls.NAME for one of the names.
inline bool isOneOf(mlir::Operation* op, std::initializer_list<llvm::StringRef> names) {
  return llvm::is_contained(names, op->getName().stripDialect());
}

// The op that makes `value`, if its name is ls.NAME. Otherwise null.
inline mlir::Operation* madeBy(mlir::Value value, llvm::StringRef name) {
  mlir::Operation* op = value.getDefiningOp();
  return op && isOneOf(op, {name}) ? op : nullptr;
}

}  // namespace lockstep

#endif  // OPS_MATCHING_H_
