// The CPU back end. All work is done by the time its call returns.

#ifndef RUNTIME_BACKENDS_CPU_CPU_DEVICE_H_
#define RUNTIME_BACKENDS_CPU_CPU_DEVICE_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "runtime/backends/common/device.h"

namespace lockstep::runtime {

// `threads` counts the thread that calls the device.
absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(int threads);

// How bfloat16 products and convolutions are computed. The processor decides that, except in tests.
enum class BFloat16Route : uint8_t {
  kWidened,  // as float32 calls
  kOneDnn,   // by oneDNN's bfloat16 kernels, and widened where it has none
};
absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(int threads, BFloat16Route route);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CPU_CPU_DEVICE_H_
