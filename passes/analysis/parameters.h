// The model's parameters, and what is computed from them.

#ifndef PASSES_ANALYSIS_PARAMETERS_H_
#define PASSES_ANALYSIS_PARAMETERS_H_

#include <functional>

#include "ops/program.h"
#include "passes/recipe/recipe.h"

namespace lockstep {

inline bool isParameter(StateOp state) { return state.getKind() == "parameter"; }

// Whether `group` is about one of the parameter's names.
bool isInGroup(StateOp parameter, const Recipe::Group& group);

// Tells whether a value is computed from a state that `counts`. It remembers its answers by op, so
// ops may be added during its life but not erased.
class Dependence {
 public:
  explicit Dependence(std::function<bool(StateOp)> counts) : counts_(std::move(counts)) {}

  bool operator()(mlir::Value value);

 private:
  std::function<bool(StateOp)> counts_;
  llvm::DenseMap<mlir::Operation*, bool> known_;
};

}  // namespace lockstep

#endif  // PASSES_ANALYSIS_PARAMETERS_H_
