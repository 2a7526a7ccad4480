// Ops that run as one kernel; see fusion.td.

#ifndef OPS_FUSION_H_
#define OPS_FUSION_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/fusion.h.inc"

namespace lockstep {

void addFusionOps(GraphDialect& dialect);

}  // namespace lockstep

#endif  // OPS_FUSION_H_
