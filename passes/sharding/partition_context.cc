// Rewrites the program as one rank of the context axis sees it; see partition_along.cc.

#include "passes/passes.h"
#include "passes/sharding/propagation.h"

namespace lockstep {

void partitionContext(Pass& pass) { partitionAlong(pass, MeshAxis::Context); }

}  // namespace lockstep
