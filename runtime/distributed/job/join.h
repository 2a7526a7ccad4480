// Joining and closing the job that this process belongs to.
//
// MPI's start and end are the only waits that cannot be polled. If either outlasts the timeout, the
// process says so and exits.

#ifndef RUNTIME_DISTRIBUTED_JOB_JOIN_H_
#define RUNTIME_DISTRIBUTED_JOB_JOIN_H_

#include <memory>

#include "absl/status/statusor.h"
#include "runtime/distributed/job/job.h"

namespace lockstep::runtime {

// Without a launcher, this is a job of one process, and MPI is not touched.
absl::StatusOr<std::unique_ptr<Job>> JoinJob(Seconds timeout);

absl::Status CloseJob(Job& job, Seconds timeout);

// For an error that a launcher's processes meet before they can talk, most likely all of them. All
// but the first pause here, so that the launcher ends them before they repeat its message.
void LetFirstProcessSpeak();

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_JOIN_H_
