// Whether mpirun, srun or the like started this process, as its environment tells.

#ifndef RUNTIME_DISTRIBUTED_JOB_LAUNCHER_H_
#define RUNTIME_DISTRIBUTED_JOB_LAUNCHER_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"

namespace lockstep::runtime {

struct Launch {
  int process = 0;
  std::optional<int> processes;  // not every launcher says
};

// Nothing if there is no launcher, or if it started this process alone.
std::optional<Launch> FindLaunch();

// Fails if a launcher started several processes that MPI cannot join, as torchrun does. Each would
// train alone.
absl::Status CheckLauncher();

// Whether it is mpirun or the like, even of one process. That follows SIGTERM with SIGKILL at once.
bool UnderMpiLauncher();

enum class MpiFamily : uint8_t { kOpenMpi, kMpich };

// Whose library the launcher needs. Nothing if either may do, as with srun --mpi=pmix.
std::optional<MpiFamily> FamilyOfLauncher();

// Whether this is one of several processes that are to meet at torch.distributed's store, which
// only the Python package can do.
bool UnderTorchLauncher();

// This process's number on its machine, if such a launcher gives one.
std::optional<int> TorchLocalRank();

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_LAUNCHER_H_
