// The classes of reductions.td, for the few passes whose subject they are.

#ifndef OPS_REDUCTION_OPS_H_
#define OPS_REDUCTION_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/reductions.h.inc"

#endif  // OPS_REDUCTION_OPS_H_
