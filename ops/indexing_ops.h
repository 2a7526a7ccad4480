// The classes of indexing.td. No pass includes this; see ops/core/interfaces.td.

#ifndef OPS_INDEXING_OPS_H_
#define OPS_INDEXING_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/indexing.h.inc"

#endif  // OPS_INDEXING_OPS_H_
