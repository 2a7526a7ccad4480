// Lets each Tunable op take the form that the target runs fastest. Most of the patterns are in
// ops/patterns: products take their bias and ReLU, library calls get the layouts that they like,
// and a long concatenation is joined a few pieces at a time.

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace lockstep {

void tuneOps(Pass& pass) {
  rewriteEach(pass, &Tunable::tune, Builder::Broadcasts::Explicit);
  simplify(pass);
}

}  // namespace lockstep
