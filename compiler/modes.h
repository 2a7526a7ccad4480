// A model's graphs for training and for evaluation.
//
// lockstep.export traces a model as it is, and again after `model.eval()`. Where the two differ,
// the module holds one as its ls.program and the other in a nested module, @training or
// @evaluation. Both declare the same states. A plan keeps both, so that it can be compiled again
// for the other mode.

#ifndef COMPILER_MODES_H_
#define COMPILER_MODES_H_

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace lockstep {

void addEvaluationGraph(mlir::ModuleOp module, mlir::OwningOpRef<mlir::ModuleOp> evaluation);

enum class Use : uint8_t { Training, Evaluation };

// Records an error that applies to one use of the model only.
void refuseFor(mlir::ModuleOp module, Use use, mlir::Location location, const llvm::Twine& why);
// Reports that error, if there is one.
mlir::LogicalResult checkUse(mlir::ModuleOp module, Use use);

// Makes the module's ls.program the one for this use.
void selectGraph(mlir::ModuleOp module, Use use);
// Leaves only that program.
void dropOtherUses(mlir::ModuleOp module);

}  // namespace lockstep

#endif  // COMPILER_MODES_H_
