// The classes of normalization.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_NORMALIZATION_OPS_H_
#define OPS_NORMALIZATION_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/normalization.h.inc"

#endif  // OPS_NORMALIZATION_OPS_H_
