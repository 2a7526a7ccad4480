// Set matching; see assignment.td.

#ifndef OPS_ASSIGNMENT_H_
#define OPS_ASSIGNMENT_H_

#include "ops/core/builder.h"

namespace lockstep {

void addAssignmentOps(GraphDialect& dialect);

Tensor assign(const Tensor& cost, const Tensor& count);

}  // namespace lockstep

#endif  // OPS_ASSIGNMENT_H_
