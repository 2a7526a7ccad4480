// A pass over the program of a module, or over each stage's once a pipeline is cut.
//
// A pass is a function of a Pass. It reads its options from the program's own recipe, so any dump
// is a complete input for the passes after it. To refuse the program, it calls Pass::fail or lets a
// ProgramError escape, which is reported at the Builder's location.

#ifndef PASSES_STAGE_H_
#define PASSES_STAGE_H_

#include <memory>

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"
#include "ops/core/blocks.h"
#include "ops/program.h"
#include "passes/recipe/recipe.h"

namespace lockstep {

struct Pass {
  ProgramOp program;
  Recipe recipe;
  Builder b;

  mlir::Block& body() { return *program.getBody(); }
  // The program's ops as they are now, for a loop that changes them. Those in bodies are included.
  std::vector<mlir::Operation*> ops() { return opsIn(body()); }
  // This one and those of the other stages.
  llvm::SmallVector<ProgramOp> programs() {
    return llvm::to_vector(program->getBlock()->getOps<ProgramOp>());
  }
  template <typename Op>
  llvm::SmallVector<Op> opsOfAllStages() {
    llvm::SmallVector<Op> all;
    for (ProgramOp each : programs()) all.append(opsIn<Op>(*each.getBody()));
    return all;
  }
  // The input that the recipe's `key` names, which must have `axis`.
  InputOp findInput(llvm::StringRef key, llvm::StringRef name, std::optional<int64_t> axis);
  // For a pass that comes before any ls.loop is made.
  void refuseLoops(const llvm::Twine& who);
  [[noreturn]] void fail(mlir::Operation* op, const llvm::Twine& message,
                         const llvm::Twine& note = "");
};

struct Stage {
  llvm::StringLiteral name;
  llvm::StringLiteral summary;
  void (*run)(Pass&);
  // Dialects in which the pass makes ops, beyond the graph's.
  void (*addDialects)(mlir::DialectRegistry&) = nullptr;
  // The axis of the mesh without which the pipeline leaves it out, if any.
  int64_t Recipe::Mesh::* axis = nullptr;

  // Kernels serve all the programs, so a pass that knows them runs once, and goes through those
  // itself.
  bool runsOnce() const { return addDialects != nullptr; }
};

std::unique_ptr<mlir::Pass> createPass(const Stage& stage);

// The module's program, or the first stage's. Null, after an error, if it has no such thing.
ProgramOp findProgram(mlir::ModuleOp module);

// Records that the module is written in today's syntax.
void setVersion(mlir::ModuleOp module);

}  // namespace lockstep

#endif  // PASSES_STAGE_H_
