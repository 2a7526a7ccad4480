// Rows of activations on which no output depends, such as those of padding, of tokens whose labels
// are ignored, and of all but the class token in an encoder's last layer.

#ifndef OPS_PATTERNS_UNUSED_ROWS_H_
#define OPS_PATTERNS_UNUSED_ROWS_H_

#include "ops/core/builder.h"

namespace lockstep {

// Multiplies such rows by zero before a product reads them, for a target whose products skip empty
// rows. `block` is a forward pass whose broadcasts are still implicit.
void zeroUnusedRows(Builder& b, mlir::Block& block);

}  // namespace lockstep

#endif  // OPS_PATTERNS_UNUSED_ROWS_H_
