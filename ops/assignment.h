// Set matching; see assignment.td.

#ifndef OPS_ASSIGNMENT_H_
#define OPS_ASSIGNMENT_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/assignment.h.inc"

namespace lockstep {

void addAssignmentOps(GraphDialect& dialect);

Tensor assign(const Tensor& cost, const Tensor& count);

}  // namespace lockstep

#endif  // OPS_ASSIGNMENT_H_
