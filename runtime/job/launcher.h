// Whether mpirun, srun or the like started this process, as its environment tells.

#ifndef RUNTIME_JOB_LAUNCHER_H_
#define RUNTIME_JOB_LAUNCHER_H_

#include <optional>

namespace lockstep::runtime {

struct Launch {
  int process = 0;
  std::optional<int> processes;  // not every launcher says
};

// Nothing if there is no launcher, or if it started this process alone.
std::optional<Launch> FindLaunch();

}  // namespace lockstep::runtime

#endif  // RUNTIME_JOB_LAUNCHER_H_
