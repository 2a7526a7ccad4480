// The CUDA back end, as the rest of the runtime sees it.
//
// This header needs no toolkit, and the program links none of NVIDIA's libraries: each is opened
// when it is first needed. Where there is no driver, or the build found no toolkit, these functions
// fail with a message that says so.

#ifndef RUNTIME_BACKENDS_CUDA_BACKEND_H_
#define RUNTIME_BACKENDS_CUDA_BACKEND_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/backends/common/device.h"
#include "runtime/distributed/collectives/communicator.h"

namespace lockstep::runtime {

// Blocks of a GPU's memory start at multiples of this, which is what cuBLASLt works best with.
inline constexpr int64_t kCudaBlockAlignment = 256;

struct GpuFacts {
  std::string name;
  int architecture;  // 90 for sm_90
  int64_t memory_bytes;
};

struct LibraryFacts {
  std::string name;
  absl::StatusOr<std::string> version;  // with the file that it came from
};

// By index. There is at least one.
absl::StatusOr<std::vector<GpuFacts>> ListGpus();

std::vector<LibraryFacts> ListCudaLibraries();

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index);

// Reads a GPU's memory without a Device. The work that writes it must have finished.
absl::Status DownloadFromGpu(int index, const std::byte* from, std::span<std::byte> host);

struct CudaGroupOptions {
  int first_rank;  // of this process, in the job
  MeshShape mesh;  // of the whole job
  std::chrono::duration<double> timeout;
};

// Joins this process's `devices`, which OpenCudaDevice made, to those of the job. `hosts` links the
// same ranks through the host's memory. The devices must outlive the group.
absl::StatusOr<std::unique_ptr<CommunicatorGroup>> ConnectCudaDevices(
    std::span<Device* const> devices, std::unique_ptr<CommunicatorGroup> hosts,
    const CudaGroupOptions& options);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CUDA_BACKEND_H_
