// The classes of custom_gradient.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_CUSTOM_GRADIENT_OPS_H_
#define OPS_CUSTOM_GRADIENT_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/custom_gradient.h.inc"

#endif  // OPS_CUSTOM_GRADIENT_OPS_H_
