// The CPU back end. All work is done by the time its call returns.

#ifndef RUNTIME_BACKENDS_CPU_CPU_DEVICE_H_
#define RUNTIME_BACKENDS_CPU_CPU_DEVICE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "runtime/backends/common/device.h"

namespace lockstep::runtime {

// `threads` counts the thread that calls the device.
absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(int threads);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CPU_CPU_DEVICE_H_
