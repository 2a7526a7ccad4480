// The conditions on the inputs' sizes under which the exported graph is the user's model.
//
// PyTorch records two kinds without telling them apart: the user's own (`if x.shape[1] > 10`), and
// those of its stride reasoning, which treats an extent of 1 as special. The graph is right at 1
// all the same, so a condition that fails only where some extent is 1 or less is waived. That is
// judged by trying values, and a doubt is settled by enforcing the condition.

#ifndef COMPILER_IMPORT_GUARDS_H_
#define COMPILER_IMPORT_GUARDS_H_

#include "compiler/import/context.h"

namespace lockstep::pt2 {

// `arguments` are the graph's inputs.
void requireGuards(Context& context, const ExportedProgram& program,
                   llvm::ArrayRef<Object> arguments);

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_GUARDS_H_
