// The classes of views.td, for the few passes whose subject they are. Others use views.h.

#ifndef OPS_VIEW_OPS_H_
#define OPS_VIEW_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/views.h.inc"

#endif  // OPS_VIEW_OPS_H_
