// Joining and closing the job that this process belongs to.
//
// MPI's start and end are the only waits that cannot be polled. If either outlasts the timeout, the
// process says so and exits.

#ifndef TOOLS_CLI_LAUNCH_H_
#define TOOLS_CLI_LAUNCH_H_

#include <memory>

#include "absl/status/statusor.h"
#include "runtime/job/job.h"

namespace lockstep::cli {

// Without a launcher, this is a job of one process, and MPI is not touched.
absl::StatusOr<std::unique_ptr<runtime::Job>> JoinJob(runtime::Seconds timeout);

absl::Status CloseJob(runtime::Job& job, runtime::Seconds timeout);

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_LAUNCH_H_
