// What splitting one axis of one tensor entails along the tensor axis of the mesh.
//
// A split spreads both ways, to an op's other operands as to its results, wherever the op's rule
// gives them the same factor. It ends where the factor is summed over, or at an op that cannot take
// it. The ops that it reaches are a region: all that has to do with one layer's heads, say, from
// the weights through the backward pass to the optimiser's moments.

#ifndef PASSES_SHARDING_SPLIT_REGIONS_H_
#define PASSES_SHARDING_SPLIT_REGIONS_H_

#include "llvm/ADT/MapVector.h"
#include "passes/sharding/sharding_choices.h"
#include "passes/stage.h"

namespace lockstep {

// Costs are at typical sizes.
struct SplitRegion {
  mlir::Value seed;
  Placement split;
  llvm::MapVector<mlir::Operation*, Choice> ops;  // states among them
  llvm::DenseSet<mlir::Value> values;

  double traffic = 0;   // bytes that it leaves partial, or that an op needs whole
  double crossing = 0;  // bytes that regions claimed earlier have in other placements
  double work = 0;      // multiply-adds that it divides
  double stateBytes = 0;
  double productBytes = 0;  // of the largest tensor of each product or lookup
  // Whether it divides a product with a weight or a lookup in one, not just sums with one.
  bool dividesWeight = false;
  // Splits of the seed with fewer rows, which would pass the first op that this one does not.
  llvm::SmallVector<Placement, 3> coarser;
};

class RegionFinder {
 public:
  explicit RegionFinder(Pass& pass);

  SplitRegion grow(mlir::Value seed, const Placement& split) const;
  // The region of `split` or of a coarser one, whichever costs least.
  SplitRegion cheapest(mlir::Value seed, const Placement& split,
                       llvm::function_ref<double(const SplitRegion&)> cost) const;

  // Later regions end at its ops.
  void claim(const SplitRegion& region) { claimed_.insert(region.ops.begin(), region.ops.end()); }
  const Choice* claimOn(mlir::Operation* op) const;

  // Whether it comes from a weight or a moment, and whether from an input.
  bool isWeighted(mlir::Value value) const { return weighted_.contains(producerOf(value)); }
  bool isOfBatch(mlir::Value value) const { return ofBatch_.contains(producerOf(value)); }

 private:
  class Growth;

  const ShardingRule* ruleOf(mlir::Operation* op) const;

  llvm::DenseMap<mlir::Operation*, ShardingRule> rules_;
  llvm::DenseSet<mlir::Operation*> weighted_, ofBatch_;
  llvm::DenseMap<mlir::Operation*, Choice> claimed_;
};

}  // namespace lockstep

#endif  // PASSES_SHARDING_SPLIT_REGIONS_H_
