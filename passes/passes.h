// The passes that every back end shares, in the order in which they run. Each has a file of its
// name, which opens with what it does.

#ifndef PASSES_PASSES_H_
#define PASSES_PASSES_H_

#include "llvm/ADT/ArrayRef.h"
#include "passes/stage.h"

namespace lockstep {

void configure(Pass& pass);
void inferShapes(Pass& pass);
void legalizeViews(Pass& pass);
void resolveBroadcasts(Pass& pass);
void differentiate(Pass& pass);
void addOptimizer(Pass& pass);
void decompose(Pass& pass);
void simplify(Pass& pass);
void propagatePlacements(Pass& pass);
void insertCollectives(Pass& pass);
void partition(Pass& pass);
void assignLayouts(Pass& pass);
void fuse(Pass& pass);
void lowerFusions(Pass& pass);
void planBuffers(Pass& pass);

llvm::ArrayRef<Stage> sharedStages();

// Replaces one composite op by its parts.
void decomposeOp(Builder& b, Composite op);

}  // namespace lockstep

#endif  // PASSES_PASSES_H_
