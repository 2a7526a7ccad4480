// The commands for the ops in which ranks exchange tensors.

#ifndef COMPILER_PLAN_COLLECTIVES_H_
#define COMPILER_PLAN_COLLECTIVES_H_

#include "compiler/plan/size_table.h"
#include "ops/core/interfaces.h"

namespace lockstep {

plan::MeshAxis planAxisOf(mlir::Operation* collective);
plan::Reduction reductionNamed(llvm::StringRef kind);

// For a collective that fills the buffer `to` from the buffer `from`. It is NONE for any other op.
plan::ActionUnion collectiveFor(mlir::Operation* op, SizeTable& sizes, uint32_t from, uint32_t to);

}  // namespace lockstep

#endif  // COMPILER_PLAN_COLLECTIVES_H_
