// The CPU back end of a build that leaves it out, and oneDNN with it.

#include "runtime/backends/cpu/cpu_device.h"

namespace lockstep::runtime {

absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(int threads) {
  return absl::UnimplementedError("this build of Lockstep has no CPU back end");
}

}  // namespace lockstep::runtime
