// The rows of the table: each routine at the shapes that models give it.

#ifndef BENCHMARKS_DENSE_CASES_H_
#define BENCHMARKS_DENSE_CASES_H_

#include "benchmarks/dense/operations.h"

namespace lockstep::benchmarks {

struct Case {
  std::string routine, layer;
  std::function<Comparison(Bench&)> set_up;
};

// Those of one routine follow each other.
std::vector<Case> AllCases();

}  // namespace lockstep::benchmarks

#endif  // BENCHMARKS_DENSE_CASES_H_
