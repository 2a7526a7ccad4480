// Copies to a GPU from memory that is not its allocator's, on that GPU or on another.

#ifndef RUNTIME_BACKENDS_CUDA_DEVICE_COPIES_H_
#define RUNTIME_BACKENDS_CUDA_DEVICE_COPIES_H_

#include <map>
#include <memory>
#include "runtime/backends/common/device.h"
#include "runtime/backends/cuda/gpu.h"

namespace lockstep::runtime::cuda {

class DeviceCopies {
 public:
  explicit DeviceCopies(const Gpu& gpu) : gpu_(gpu), driver_(gpu.driver()) {}

  // Packs pieces that lie on a GPU together at `to`. Even if it fails, it returns only once nothing
  // will read them any more. The GPU's context must be current.
  absl::Status Pack(const Pieces& from, std::byte* to, CUstream stream);

 private:
  absl::StatusOr<CUcontext> ContextOf(int index);
  absl::Status Enqueue(const Pieces& from, std::byte* to, CUstream stream);

  const Gpu& gpu_;
  const Driver& driver_;
  std::map<int, std::unique_ptr<Gpu>> sources_;  // by ordinal
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_DEVICE_COPIES_H_
