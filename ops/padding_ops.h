// The classes of padding.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_PADDING_OPS_H_
#define OPS_PADDING_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/padding.h.inc"

#endif  // OPS_PADDING_OPS_H_
