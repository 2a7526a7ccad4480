// The regions whose activations the backward pass computes again.

#ifndef PASSES_ANALYSIS_RECOMPUTATION_H_
#define PASSES_ANALYSIS_RECOMPUTATION_H_

#include <string>

#include "ops/core/location.h"
#include "passes/recipe/recipe.h"

namespace lockstep {

// The outermost module around the op that the recipe names, or else the model's own checkpoint
// around it. Empty for none. No region reaches from one stage of a pipeline into the next.
inline std::string recomputedRegionOf(mlir::Operation* op, const Recipe& recipe) {
  const SourceLine source = sourceOf(op->getLoc());
  std::string region;
  for (const std::string& glob : recipe.recompute) {
    const std::optional<llvm::StringRef> match = matchPath(glob, source.module);
    if (match && (region.empty() || match->size() < region.size())) region = match->str();
  }
  if (region.empty() && source.checkpoint != 0)
    region = "checkpoint " + std::to_string(source.checkpoint);
  return region.empty() || !source.stage ? region : region + " in " + std::to_string(*source.stage);
}

}  // namespace lockstep

#endif  // PASSES_ANALYSIS_RECOMPUTATION_H_
