// What the processes of a job settle about a batch before each step. Any disagreement is the same
// error on all of them.
//
// Either every process holds the whole batch, or each holds rows of its own and the batch is theirs
// one after another. Then they may differ only in their rows and on ragged axes, and the inputs
// that have no batch axis must be identical. A process that has run out of data takes part with no
// rows, and gets all the rest from the first that has some.
//
// Processes that hold parts of one replica then send each other their rows, so they must agree on
// the ragged axes too. The batch is the same on every mesh.
//
// The host compares values by their checksums, so it downloads those of them that lie on a GPU.

#ifndef RUNTIME_SESSION_JOB_BATCHES_H_
#define RUNTIME_SESSION_JOB_BATCHES_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/distributed/job/job.h"
#include "runtime/executor/batch.h"
#include "runtime/io/tensor.h"
#include "runtime/plan/plan_generated.h"
#include "runtime/session/device_assignment.h"

namespace lockstep::runtime {

// Each process must have passed its batch through CountRows and ConvertInputs.

absl::Status RequireSameBatch(Job& job, const plan::Program& program, const TensorMap& batch);

struct OwnBatch {
  TensorSet contents;  // may point into the tensors that it was made from
  BatchPart part;
};

// `own` is null if this process has run out, which not all may have. With the `pools` of a
// DeviceAssignment, the result has all the rows of this process's pool.
absl::StatusOr<OwnBatch> JoinBatches(Job& job, const plan::Program& program, const TensorMap* own,
                                     std::span<const Pool> pools = {});

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_JOB_BATCHES_H_
