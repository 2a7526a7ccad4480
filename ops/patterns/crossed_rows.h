// A matrix has crossed rows if it merges axes that lie in memory in another order, as when a model
// puts the sequence before the batch. No strides describe it, so a product would need a copy. But a
// product does the same to every row, and a sum takes them in any order, so both can follow memory.

#ifndef OPS_PATTERNS_CROSSED_ROWS_H_
#define OPS_PATTERNS_CROSSED_ROWS_H_

#include "ops/core/builder.h"

namespace lockstep {

// The operand of a reduction over `axes`, with its rows in memory's order if they are among those.
Tensor uncrossedFor(const Tensor& x, llvm::ArrayRef<int64_t> axes);

}  // namespace lockstep

#endif  // OPS_PATTERNS_CROSSED_ROWS_H_
