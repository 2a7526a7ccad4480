// Finds the zeros of an operand. A ReLU makes half of an activation and of its gradient zeros, and
// padding and ignored labels leave whole rows of a gradient empty.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_ZEROS_H_
#define RUNTIME_BACKENDS_CPU_DENSE_ZEROS_H_

#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "runtime/backends/cpu/dense/gemm.h"

namespace lockstep::runtime::dense {

// Zero times anything else is a NaN, so zeros can be left out only beside what is finite.
bool IsFinite(const Routines& routines, const Matrix& x, int64_t rows, int64_t columns);

// An estimate, from a sample.
double ShareOfZeros(const Matrix& x, int64_t rows, int64_t columns);

// A matrix whose rows each lie together.
struct Rows {
  const float* data;
  int64_t count, stride, length;
};

bool IsEmpty(const Routines& routines, const Rows& rows, int64_t row);

// The rows that a product cannot do without: those that are not empty, and one that is, which
// stands for the others.
struct Picks {
  std::vector<int32_t> numbers;  // as Lines want them
  int64_t count = 0;
  int32_t empty = -1;
};

// Null if a sample finds few empty rows.
std::optional<Picks> PickRows(const Routines& routines, const Rows& rows);

using Bounds = absl::InlinedVector<int64_t, 8>;
// The `parts + 1` bounds of pieces that have about as many rows that are not empty, by a sample; or
// nothing if it finds no empty ones.
Bounds EvenCuts(const Rows& rows, int64_t parts);

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_ZEROS_H_
