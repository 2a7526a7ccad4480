// The classes of generators.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_GENERATOR_OPS_H_
#define OPS_GENERATOR_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/generators.h.inc"

#endif  // OPS_GENERATOR_OPS_H_
