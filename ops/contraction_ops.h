// The classes of contractions.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_CONTRACTION_OPS_H_
#define OPS_CONTRACTION_OPS_H_

#include <array>

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/contractions.h.inc"

#endif  // OPS_CONTRACTION_OPS_H_
