// The classes of pointwise.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_POINTWISE_OPS_H_
#define OPS_POINTWISE_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/pointwise.h.inc"

#endif  // OPS_POINTWISE_OPS_H_
