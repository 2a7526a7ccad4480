#include "passes/analysis/parameters.h"

#include "ops/core/blocks.h"

namespace lockstep {

bool isInGroup(StateOp parameter, const Recipe::Group& group) {
  return isParameter(parameter) &&
         llvm::any_of(
             parameter.getNames().getAsValueRange<mlir::StringAttr>(),
             [&](llvm::StringRef name) { return matchPath(group.match, name).has_value(); });
}

bool Dependence::operator()(mlir::Value value) {
  for (llvm::SmallVector<mlir::Operation*> open = {producerOf(value)}; !open.empty();) {
    mlir::Operation* op = open.back();
    const size_t depth = open.size();
    auto state = llvm::dyn_cast<StateOp>(op);
    bool depends = state && counts_(state);
    for (const mlir::Value input : inputsOf(op)) {
      const auto found = known_.find(producerOf(input));
      if (found == known_.end()) open.push_back(producerOf(input));
      depends |= found != known_.end() && found->second;
    }
    if (open.size() == depth) known_[open.pop_back_val()] = depends;
  }
  return known_.at(producerOf(value));
}

}  // namespace lockstep
