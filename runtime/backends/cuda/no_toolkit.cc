// The back end of a build that found no CUDA toolkit.

#include "runtime/backends/cuda/backend.h"

namespace lockstep::runtime {
namespace {

absl::Status NotBuilt() {
  return absl::UnimplementedError(
      "this build of Lockstep has no CUDA back end; build it on a machine with a CUDA toolkit");
}

}  // namespace

absl::StatusOr<std::vector<GpuFacts>> ListGpus() { return NotBuilt(); }

std::vector<LibraryFacts> ListCudaLibraries() { return {}; }

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index) { return NotBuilt(); }

absl::Status DownloadFromGpu(int index, const std::byte* from, std::span<std::byte> host) {
  return NotBuilt();
}

absl::StatusOr<std::unique_ptr<CommunicatorGroup>> ConnectCudaDevices(
    std::span<Device* const> devices, std::unique_ptr<CommunicatorGroup> hosts,
    const CudaGroupOptions& options) {
  return NotBuilt();
}

}  // namespace lockstep::runtime
