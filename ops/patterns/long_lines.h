// The part of long_lines.cc that another pattern finishes with.

#ifndef OPS_PATTERNS_LONG_LINES_H_
#define OPS_PATTERNS_LONG_LINES_H_

#include "ops/indexing_ops.h"

namespace lockstep {

// What `op` would make of `base`, with its line divided among threads. Null if that is short.
Tensor dividedScatter(ScatterOp op, const Tensor& base);

}  // namespace lockstep

#endif  // OPS_PATTERNS_LONG_LINES_H_
