// The communicators of ranks whose devices use the host's memory.
//
// A group or a lane that lies within this process works on the ranks' memory directly. One that
// reaches other processes goes through the job, and such a group's collectives overlap the ranks'
// work. Different threads may use a rank's different lanes at the same time.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_HOST_GROUP_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_HOST_GROUP_H_

#include <memory>
#include <vector>

#include "runtime/distributed/collectives/communicator.h"
#include "runtime/distributed/job/job.h"

namespace lockstep::runtime {

struct HostGroupOptions {
  MeshShape mesh;     // of the whole job
  bool spin = false;  // each rank has a core to itself

  // Neither is needed in a lone process. The job must outlive the group.
  Job* job = nullptr;
  std::vector<int> ranks_by_process;
};

// All processes of the job call it together.
absl::StatusOr<std::unique_ptr<CommunicatorGroup>> ConnectHosts(const HostGroupOptions& options);

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_HOST_GROUP_H_
