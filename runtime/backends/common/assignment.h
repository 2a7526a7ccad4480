// The Assign command of plan.fbs, solved in the host's memory.
//
// Each row is a rectangular assignment problem. Targets are added one at a time, each along the
// cheapest path that alternates between unmatched and matched pairs and ends at a free query.
// Prices on the targets and queries keep every reduced cost at least 0, so that Dijkstra's search
// finds that path. A row takes O(count^2 * queries) time, in double precision.

#ifndef RUNTIME_BACKENDS_COMMON_ASSIGNMENT_H_
#define RUNTIME_BACKENDS_COMMON_ASSIGNMENT_H_

#include <cstdint>

#include "absl/status/status.h"

namespace lockstep::runtime {

struct AssignCall {
  const float* cost;     // [rows, targets, queries]; +inf forbids a pair
  const int64_t* count;  // [rows]
  int64_t* out;          // [rows, targets]
  int64_t rows;
  int64_t targets;
  int64_t queries;
  int64_t first_row = 0;  // what messages call the first row
};

// Stops at the first row that has no answer, and names it.
absl::Status SolveAssignments(const AssignCall& call);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_COMMON_ASSIGNMENT_H_
