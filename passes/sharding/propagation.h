// What the axes of the mesh that divide the model share with the data axis.

#ifndef PASSES_SHARDING_PROPAGATION_H_
#define PASSES_SHARDING_PROPAGATION_H_

#include "passes/sharding/sharding_choices.h"
#include "passes/stage.h"

namespace lockstep {

// Has `propagateAlong` place the op so, whatever its operands suggest.
void prescribe(mlir::Operation* op, const Choice& choice);

// Places every tensor along one axis, starting from the states and reshards that are placed already
// and from what is prescribed; see propagate_placements.cc.
void propagateAlong(Pass& pass, MeshAxis over);

// Rewrites a program that is placed along an axis of the model as one rank of that axis sees it.
void partitionAlong(Pass& pass, MeshAxis over);

}  // namespace lockstep

#endif  // PASSES_SHARDING_PROPAGATION_H_
