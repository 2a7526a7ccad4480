// Finds the zeros of an operand. A ReLU makes half of an activation and of its gradient zeros, and
// padding and ignored labels leave whole rows empty, which the next layer's bias makes equal.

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

// Whether a row has the same bits as the one before.
bool IsRepeated(const Rows& rows, int64_t row);

// The rows that a product can do without.
enum class Spare : uint8_t {
  kEmpty,
  kEmptyOrRepeated,  // or the same as the one before
};

// The rows that are not spare, and the first empty one, which stands for the others.
struct Picks {
  // A run of rows that were left out, and the picked row that they equal.
  struct Gap {
    int32_t first, count, like;
  };

  std::vector<int32_t> numbers;  // as Lines want them
  int64_t count = 0;
  std::vector<Gap> gaps;
};

// Null if a sample finds few spare rows.
std::optional<Picks> PickRows(const Routines& routines, const Rows& rows, Spare spare);

using Bounds = absl::InlinedVector<int64_t, 8>;
// The `parts + 1` bounds of pieces that have about as many rows that are not spare, by a sample; or
// nothing if it finds no spare ones.
Bounds EvenCuts(const Rows& rows, int64_t parts, Spare spare);

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_ZEROS_H_
