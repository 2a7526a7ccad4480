// Small programs, built without the compiler, whose kernels are those of kernels.cc.

#ifndef RUNTIME_TESTING_PROGRAMS_H_
#define RUNTIME_TESTING_PROGRAMS_H_

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/io/tensor.h"
#include "runtime/plan/plan_file.h"

namespace lockstep::runtime {

struct TestProgram {
  [[nodiscard]] absl::Status Write(const std::filesystem::path& path) const;
  [[nodiscard]] absl::StatusOr<Plan> WriteAndLoad(const std::filesystem::path& path) const;

  plan::ProgramT program;
  std::vector<Tensor> initial_values;
};

// Least squares. The inputs are x, float32 [n, 3], and y, int64 [n], with n <= 100 and each y in
// [0, 10). The outputs are loss = sum((x @ w - y)^2) and prediction = x @ w. The weight, named both
// "w" and "tied.w", starts as (1, 0, -1); training subtracts 0.01 * x.T @ (x @ w - y) from it.
TestProgram Regression(bool training);

// Rows for it, numbered from `first`: x = (i/10, 1, -i/5) and y = i % 10.
TensorSet RegressionRows(int64_t first, int64_t count);

// Sizes that the data decides. The input is counts, int64 [n]. Each rank sums its rows into `kept`,
// which must be at most 50, and counts that many numbers up from 100 times its first row. The
// outputs are those numbers, split; the ranks' counts, gathered; and the seed.
TestProgram Counting();

// One Assign. The inputs are cost, float32 [n, 2, 2], and count, int64 [n]; the output is split.
TestProgram Matching();

// The training of Regression in two or more stages, with the loss as its only output and no limit
// on n. The first stage holds the weight, the last checks the labels, and any others pass tensors
// on. Its Data symbols come after n.
TestProgram PipelinedRegression(int stages, int64_t micro_batch);

// States that are divided in every way, on a tensor axis of 2, a context axis of 1 and two stages,
// or else on no mesh. All are float32, and count up from the number given here:
//
//   columns   a parameter [2, 5, 3], divided along its middle axis     100
//   rows      a parameter [3, 2] of stage 1, divided along its first   200
//   whole     a buffer [4], also named "tied"                          300
//   moment    the optimiser's [4, 3] of stage 0, divided along its last axis and sharded   400
//
// The input is x, int64 [n], and the first output is a copy of it, split. With a mesh, three more
// come from `columns`: all of it, gathered; its Halo of the two rows from 2 on; and its AllToAll.
TestProgram DividedStates(bool on_mesh);

}  // namespace lockstep::runtime

#endif  // RUNTIME_TESTING_PROGRAMS_H_
