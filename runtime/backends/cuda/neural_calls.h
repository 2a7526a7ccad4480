// Convolutions and fused attention by cuDNN, through its graph interface.

#ifndef RUNTIME_BACKENDS_CUDA_NEURAL_CALLS_H_
#define RUNTIME_BACKENDS_CUDA_NEURAL_CALLS_H_

#include "runtime/backends/cuda/work_queue.h"

namespace lockstep::runtime::cuda {

class NeuralCalls {
 public:
  static absl::StatusOr<NeuralCalls> Create(const Gpu& gpu, WorkQueue& queue);

  // Only engines that give the same bits on every run are used.
  [[nodiscard]] absl::StatusOr<std::shared_ptr<LibraryCall>> Prepare(
      const ConvolutionShape& shape) const;
  [[nodiscard]] absl::StatusOr<std::shared_ptr<LibraryCall>> Prepare(
      const AttentionShape& shape) const;

 private:
  NeuralCalls(int architecture, WorkQueue& queue, Owned<cudnnHandle_t> handle)
      : architecture_(architecture), queue_(&queue), handle_(std::move(handle)) {}

  int architecture_;
  WorkQueue* queue_;
  Owned<cudnnHandle_t> handle_;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_NEURAL_CALLS_H_
