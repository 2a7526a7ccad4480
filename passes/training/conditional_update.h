// Updates that a step may have to leave out.

#ifndef PASSES_TRAINING_CONDITIONAL_UPDATE_H_
#define PASSES_TRAINING_CONDITIONAL_UPDATE_H_

#include "ops/program.h"

namespace lockstep {

// Leaves the update's state as it was unless the boolean scalar `condition` holds.
void updateOnlyIf(Builder& b, UpdateOp update, mlir::Value condition);

}  // namespace lockstep

#endif  // PASSES_TRAINING_CONDITIONAL_UPDATE_H_
