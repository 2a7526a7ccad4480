// Putting together the parts of an output that ranks and processes hold.

#ifndef RUNTIME_SESSION_JOB_OUTPUTS_H_
#define RUNTIME_SESSION_JOB_OUTPUTS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "runtime/distributed/job/job.h"
#include "runtime/io/tensor.h"
#include "runtime/plan/plan_generated.h"
#include "runtime/session/device_assignment.h"

namespace lockstep::runtime {

// Concatenates parts along the output's batch axis. They must agree on the other axes.
absl::StatusOr<Tensor> JoinParts(const plan::Output& output, std::vector<Tensor> parts);

// Each process brings a part, and the first or all get them, by process.
absl::StatusOr<std::vector<Tensor>> ExchangeParts(Job& job, const Tensor& own, bool to_all);

// Every process of the job brings a part, and gets those of its own pool, concatenated along
// `axis`. `own` must have their shape on the other axes. `extents` has each process's on that one.
absl::StatusOr<Tensor> JoinInPool(Job& job, Pool pool, const TensorView& own, size_t axis,
                                  std::span<const int64_t> extents);

// Where processes have pooled their rows, each calls this with what it holds of an output that is
// split by rows. It gets the part that belongs to the `rows` which it brought.
absl::StatusOr<Tensor> TakeOwnRows(Job& job, Pool pool, const plan::Program& program,
                                   const plan::Output& output, const Tensor& held, int64_t rows);

// Every process calls this with what it holds of the output. Process 0 gets the whole output; the
// others get nothing. If the processes brought their own data, and hold different parts or ragged
// extents, it instead gets one tensor for each.
absl::StatusOr<std::vector<Tensor>> GatherOutput(Job& job, const plan::Program& program,
                                                 const plan::Output& output, Tensor own,
                                                 bool own_data);

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_JOB_OUTPUTS_H_
