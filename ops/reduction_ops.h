// The classes of reductions.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_REDUCTION_OPS_H_
#define OPS_REDUCTION_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/reductions.h.inc"

#endif  // OPS_REDUCTION_OPS_H_
