// The first half of fusion: which computed tensors exist in memory.
//
// The rest are inlined, that is, computed anew by each kernel that needs them. A tensor is stored
// if something other than a kernel reads it, if it cannot be computed an element at a time, or if
// it would be computed repeatedly and is not cheap. Cheap means a few instructions on at most one
// full tensor: recomputing it then reads no more memory than loading it would.

#ifndef PASSES_FUSION_STORAGE_H_
#define PASSES_FUSION_STORAGE_H_

#include "llvm/ADT/DenseSet.h"
#include "passes/stage.h"

namespace lockstep {

// Fewer neighbouring elements than this are too short a run to read at speed.
inline constexpr int64_t kShortRun = 32;

// A processor follows only so many runs of memory at once. A longer sum is also added up as its
// terms come, so that they need not all wait.
inline constexpr size_t kMostStreams = 8;

// Whether the op runs inside a generated kernel.
bool isFusible(mlir::Operation* op);

// Whether the value is a tensor that comes from nothing, such as a constant, or a view of one.
bool isGenerated(mlir::Value value);

// Inserts an ls.copy wherever an op needs in memory what its operand's views cannot give it, and
// returns the tensors that are stored.
llvm::DenseSet<mlir::Value> chooseStorage(Pass& pass);

}  // namespace lockstep

#endif  // PASSES_FUSION_STORAGE_H_
