// Rewrites the program as one rank of the tensor axis sees it; see partition_along.cc.

#include "passes/passes.h"
#include "passes/sharding/propagation.h"

namespace lockstep {

void partitionTensor(Pass& pass) { partitionAlong(pass, MeshAxis::Tensor); }

}  // namespace lockstep
