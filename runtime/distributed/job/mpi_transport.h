// The transport of a job that a launcher started.
//
// Open MPI is opened at run time, so a machine that runs one process at a time does not need it:
// the library named by LOCKSTEP_MPI_LIBRARY, or else libmpi.so.40. Only point-to-point calls are
// used, and only the thread that started MPI may use the transport.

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
