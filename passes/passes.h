// The passes that every back end shares. pipeline.cc gives their order. Each has a file of its
// name, which opens with what it does, and a test at the same path under tests/ir.

#ifndef PASSES_PASSES_H_
#define PASSES_PASSES_H_

#include "llvm/ADT/ArrayRef.h"
#include "passes/stage.h"

namespace lockstep {

// canonical/
void configure(Pass& pass);
void inferShapes(Pass& pass);
void legalizeViews(Pass& pass);
void applyPatterns(Pass& pass);
void resolveBroadcasts(Pass& pass);
void hoistFromLoops(Pass& pass);
void decompose(Pass& pass);
void simplify(Pass& pass);

// precision/
void autocast(Pass& pass);
void widenArithmetic(Pass& pass);

// autodiff/
void differentiate(Pass& pass);

// training/
void addOptimizer(Pass& pass);
void guardUpdates(Pass& pass);
void accumulate(Pass& pass);

// sharding/
void shardWeights(Pass& pass);
void placeContext(Pass& pass);
void partitionContext(Pass& pass);
void placeTensor(Pass& pass);
void partitionTensor(Pass& pass);
void propagatePlacements(Pass& pass);
void insertCollectives(Pass& pass);
void partition(Pass& pass);
void scheduleGathers(Pass& pass);

// stages/
void assignStages(Pass& pass);
void assignStates(Pass& pass);
void cutStages(Pass& pass);

// memory/
void recompute(Pass& pass);
void separateMicroBatches(Pass& pass);
void microBatch(Pass& pass);
void blockRows(Pass& pass);
void planBuffers(Pass& pass);

// fusion/
void tuneOps(Pass& pass);
void fuseEpilogues(Pass& pass);
void assignLayouts(Pass& pass);
void fuse(Pass& pass);
void lowerFusions(Pass& pass);
void batchLaunches(Pass& pass);

llvm::ArrayRef<Stage> sharedStages();

}  // namespace lockstep

#endif  // PASSES_PASSES_H_
