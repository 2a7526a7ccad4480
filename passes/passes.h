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
void findAttention(Pass& pass);
void hoistSlices(Pass& pass);
void resolveBroadcasts(Pass& pass);
void differentiate(Pass& pass);
void decompose(Pass& pass);
void recompute(Pass& pass);
void separateMicroBatches(Pass& pass);
void addOptimizer(Pass& pass);
void guardUpdates(Pass& pass);
void shardWeights(Pass& pass);
void simplify(Pass& pass);
void propagatePlacements(Pass& pass);
void microBatch(Pass& pass);
void insertCollectives(Pass& pass);
void partition(Pass& pass);
void scheduleGathers(Pass& pass);
void nestPieces(Pass& pass);
void tuneLibraryCalls(Pass& pass);
void lowerPrecision(Pass& pass);
void assignLayouts(Pass& pass);
void fuse(Pass& pass);
void lowerFusions(Pass& pass);
void batchLaunches(Pass& pass);
void planBuffers(Pass& pass);

llvm::ArrayRef<Stage> sharedStages();

// Replaces one composite op by its parts.
void decomposeOp(Builder& b, Composite op);

// Leaves the update's state as it was unless the boolean scalar `condition` holds.
void updateOnlyIf(Builder& b, UpdateOp update, mlir::Value condition);

// The values that are computed from the states that `counts`, and those states.
llvm::DenseSet<mlir::Value> computedFrom(mlir::Block& body,
                                         llvm::function_ref<bool(StateOp)> counts);
inline bool isParameter(StateOp state) { return state.getKind() == "parameter"; }

// Whether `group` is about one of the parameter's names.
bool isInGroup(StateOp parameter, const Recipe::Group& group);

}  // namespace lockstep

#endif  // PASSES_PASSES_H_
