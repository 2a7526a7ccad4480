// Changes of placement; see collectives.td.

#ifndef OPS_COLLECTIVES_H_
#define OPS_COLLECTIVES_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/collectives.h.inc"

namespace lockstep {

void addCollectiveOps(GraphDialect& dialect);

}  // namespace lockstep

#endif  // OPS_COLLECTIVES_H_
