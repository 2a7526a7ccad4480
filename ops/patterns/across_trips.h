// Doing the work of all the trips of a scan at once, before or after it.
//
// A product inside a loop has few rows, and reads its weight again in every trip. One product over
// the rows of all the trips does the same work several times faster.

#ifndef OPS_PATTERNS_ACROSS_TRIPS_H_
#define OPS_PATTERNS_ACROSS_TRIPS_H_

#include "ops/control.h"

namespace lockstep {

// Moves the products that depend on no carry to before the scan.
void hoistProducts(Builder& b, Control& loop);

// Moves the products on which no carry depends to after it.
void sinkProducts(Builder& b, Control& loop);

// Where a carry only adds up a product of each trip, as a weight's gradient does, takes that sum
// as one product after the scan. The same goes for the rows of an embedding's gradient.
void sinkSums(Builder& b, Control& loop);

// The trips of a model over characters or bytes pick the same few rows of an embedding again and
// again. If `op` is a product of such rows, or one of its two gradients, this gives its result from
// a product that has each row of the table only once. Otherwise it gives null. The program must be
// partitioned.
Tensor withoutRepeatedRows(Builder& b, mlir::Operation* op);

}  // namespace lockstep

#endif  // OPS_PATTERNS_ACROSS_TRIPS_H_
