// Copies between the host and a GPU, through two pinned buffers on a stream of their own. While the
// GPU copies one buffer, the host fills or empties the other.

#ifndef RUNTIME_BACKENDS_CUDA_TRANSFERS_H_
#define RUNTIME_BACKENDS_CUDA_TRANSFERS_H_

#include <array>
#include "runtime/backends/common/device.h"
#include "runtime/backends/cuda/gpu.h"

namespace lockstep::runtime::cuda {

class Transfers {
 public:
  static absl::StatusOr<Transfers> Create(const Gpu& gpu);

  [[nodiscard]] CUstream stream() const { return stream_.get(); }

  // The pieces are the host's. Returns once they have been read.
  absl::Status Upload(const Pieces& from, std::byte* to);
  absl::Status Download(const std::byte* from, std::span<std::byte> host);

 private:
  struct Buffer {
    Owned<std::byte*> bytes;
    Owned<CUevent> idle;  // after its last copy
  };

  explicit Transfers(const Gpu& gpu) : driver_(&gpu.driver()) {}

  const Driver* driver_;
  Owned<CUstream> stream_;
  std::array<Buffer, 2> buffers_;
  size_t turn_ = 0;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_TRANSFERS_H_
