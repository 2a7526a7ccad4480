// Collectives among GPUs. NCCL moves the tensors, and the hosts' own group carries what the ranks
// must agree on first. A lone GPU needs no NCCL.

#ifndef RUNTIME_BACKENDS_CUDA_NCCL_GROUP_H_
#define RUNTIME_BACKENDS_CUDA_NCCL_GROUP_H_

#include "runtime/backends/cuda/backend.h"
#include "runtime/backends/cuda/cuda_device.h"

namespace lockstep::runtime::cuda {

absl::StatusOr<std::unique_ptr<CommunicatorGroup>> MakeGroup(
    std::span<CudaDevice* const> devices, std::unique_ptr<CommunicatorGroup> hosts,
    const CudaGroupOptions& options);

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_NCCL_GROUP_H_
