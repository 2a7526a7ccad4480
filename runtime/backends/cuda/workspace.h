// How much workspace NVIDIA's libraries get for a call. It follows from the shape alone, and the
// library is asked for an algorithm that makes do with it. So a plan's memory can be predicted on a
// machine without a GPU, and is the same on every GPU.

#ifndef RUNTIME_BACKENDS_CUDA_WORKSPACE_H_
#define RUNTIME_BACKENDS_CUDA_WORKSPACE_H_

#include <memory>
#include "runtime/backends/common/device.h"

namespace lockstep::runtime {

int64_t CudaWorkspace(const MatMulShape& shape);
int64_t CudaWorkspace(const ConvolutionShape& shape);
int64_t CudaWorkspace(const AttentionShape& shape);

std::unique_ptr<DeviceModel> ModelOfCudaDevice();

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CUDA_WORKSPACE_H_
