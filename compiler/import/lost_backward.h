// Finds where torch.export has dropped the backward of a custom autograd.Function.
//
// It records the ops of the Function's forward as if the model had called them, so their gradient
// would be autograd's own. What is left to see is in the nodes' stack traces: more calls of a
// `forward` than of modules. A module that the model does not own looks the same, and is told apart
// only where the lines of source show it.

#ifndef COMPILER_IMPORT_LOST_BACKWARD_H_
#define COMPILER_IMPORT_LOST_BACKWARD_H_

#include <optional>

#include "compiler/import/exported_program.h"

namespace lockstep::pt2 {

// The line that calls such a Function between a trainable parameter and an output, if any.
std::optional<SourceLine> findLostBackward(const ExportedProgram& program);

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_LOST_BACKWARD_H_
