// The classes of views.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_VIEW_OPS_H_
#define OPS_VIEW_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/views.h.inc"

#endif  // OPS_VIEW_OPS_H_
