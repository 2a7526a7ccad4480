// The classes of attention.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_ATTENTION_OPS_H_
#define OPS_ATTENTION_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/attention.h.inc"

#endif  // OPS_ATTENTION_OPS_H_
