// The transport of a job that MPI's launcher started, over Open MPI or a library with MPICH's
// binary interface. Only point-to-point calls are used, and only by one thread at a time.

#ifndef RUNTIME_DISTRIBUTED_JOB_MPI_TRANSPORT_H_
#define RUNTIME_DISTRIBUTED_JOB_MPI_TRANSPORT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "runtime/distributed/job/launcher.h"
#include "runtime/distributed/job/transport.h"

namespace lockstep::runtime {

// Once in a process's life. It waits, with no deadline, for all the processes to call it.
absl::StatusOr<std::unique_ptr<Transport>> StartMpi(const Launch& launch);

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_MPI_TRANSPORT_H_
