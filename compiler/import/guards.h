// The conditions on the inputs' sizes under which the exported graph is the user's model.
//
// There are two kinds: the model's own branches (`if x.shape[1] > 10`), and the conditions that
// arise inside PyTorch's ops, whose stride reasoning treats an extent of 1 as special. The graph is
// right at 1 all the same, so such a condition is waived if it fails only where some extent is 1 or
// less. That is judged by trying values, and a doubt is settled by enforcing the condition.
//
// lockstep.export says where each arose, and its branches are never waived. Other archives do not,
// so all their conditions are taken for the second kind.

#ifndef COMPILER_IMPORT_GUARDS_H_
#define COMPILER_IMPORT_GUARDS_H_

#include "compiler/import/context.h"

namespace lockstep::pt2 {

// `arguments` are the graph's inputs.
void requireGuards(Context& context, const ExportedProgram& program,
                   llvm::ArrayRef<Object> arguments);

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_GUARDS_H_
