// The classes of indexing.td, for the few passes whose subject they are.

#ifndef OPS_INDEXING_OPS_H_
#define OPS_INDEXING_OPS_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/indexing.h.inc"

#endif  // OPS_INDEXING_OPS_H_
