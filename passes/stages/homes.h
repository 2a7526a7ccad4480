// The stage of a pipeline at which each value is at home.
//
// An op with a stage in its location runs there, and any other with its largest operand. But a
// stage computes for itself what needs no weight, and the views and the scalar arithmetic on what
// it has been sent. Such an op is portable: it runs wherever it is needed.

#ifndef PASSES_STAGES_HOMES_H_
#define PASSES_STAGES_HOMES_H_

#include "passes/stage.h"

namespace lockstep {

struct Home {
  // For a portable op, that of the value which it starts from. Null if any stage has all that it
  // needs.
  std::optional<int64_t> stage;
  bool portable = true;
};

class Homes {
 public:
  explicit Homes(Pass& pass);

  // Of the program's own ops, and those of the ls.loops among them.
  Home of(mlir::Operation* op) const { return ops_.lookup(op); }
  Home of(mlir::Value value) const;

 private:
  void visit(mlir::Block& block);
  Home find(mlir::Operation* op) const;

  llvm::DenseMap<mlir::Operation*, Home> ops_;
  llvm::DenseMap<mlir::Value, Home> carries_;
};

// Gives each state the stage that the recipe's layout has for it, if it has one.
void applyLayouts(Pass& pass);

}  // namespace lockstep

#endif  // PASSES_STAGES_HOMES_H_
