// Lets each Canonicalizable op rewrite the forward pass around it, before the gradient is taken.
// The patterns are in ops/patterns: attention goes to the library, GELU becomes one op,
// and slices move ahead of transposes. Then the rows that no output depends on
// become zeros, if the target's products skip those.

#include "ops/patterns/unused_rows.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace lockstep {

void applyPatterns(Pass& pass) {
  pass.refuseLoops("apply-patterns");
  rewriteEach(pass, &Canonicalizable::canonicalize, Builder::Broadcasts::Implicit);
  // Along these axes the masks would have to travel between ranks.
  const Recipe::Mesh& mesh = pass.recipe.mesh;
  if (!pass.recipe.describeTarget().skipsEmptyRows || mesh.context > 0 || mesh.pipeline > 0) return;
  Builder b(pass.b.getContext(), Builder::Broadcasts::Implicit);
  zeroUnusedRows(b, pass.body());
}

}  // namespace lockstep
