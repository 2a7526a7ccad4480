// The classes of assignment.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_ASSIGNMENT_OPS_H_
#define OPS_ASSIGNMENT_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/assignment.h.inc"

#endif  // OPS_ASSIGNMENT_OPS_H_
