// A GPU as a Device: a stream each for computing, copying and collectives.

#ifndef RUNTIME_BACKENDS_CUDA_CUDA_DEVICE_H_
#define RUNTIME_BACKENDS_CUDA_CUDA_DEVICE_H_

#include <functional>
#include <optional>
#include "runtime/backends/common/call_cache.h"
#include "runtime/backends/cuda/device_copies.h"
#include "runtime/backends/cuda/device_regions.h"
#include "runtime/backends/cuda/linear_algebra.h"
#include "runtime/backends/cuda/matmul.h"
#include "runtime/backends/cuda/neural_calls.h"
#include "runtime/backends/cuda/own_calls.h"
#include "runtime/backends/cuda/transfers.h"

namespace lockstep::runtime::cuda {

// A kernel of NCCL's that waits for free processors holds up every other GPU.
inline constexpr int kCommunicationPriority = -1;

class CudaDevice final : public Device {
 public:
  using Prepared = absl::StatusOr<std::shared_ptr<LibraryCall>>;

  static absl::StatusOr<std::unique_ptr<CudaDevice>> Open(int index);
  ~CudaDevice() override;

  [[nodiscard]] int64_t alignment() const override { return kCudaBlockAlignment; }
  [[nodiscard]] bool asynchronous() const override { return true; }
  Prepared Prepare(const MatMulShape& shape) override;
  Prepared Prepare(const ConvolutionShape& shape) override;
  Prepared Prepare(const AttentionShape& shape) override;
  Prepared Prepare(const RoutineShape& shape) override;

  DeviceRegions& regions() override { return regions_; }
  absl::StatusOr<uint32_t> LoadKernels(const plan::Program& program) override;
  absl::Status Upload(const Pieces& from, std::byte* to) override;
  absl::Status UploadAhead(const Pieces& from, std::byte* to) override;
  absl::Status TakeUploaded(const std::byte* from, std::byte* to, int64_t bytes) override;
  absl::Status Download(const std::byte* from, std::span<std::byte> host) override;
  absl::Status Copy(const std::byte* from, std::byte* to, int64_t bytes) override {
    return queue_.Copy(from, to, bytes);
  }
  absl::Status Zero(std::byte* to, int64_t bytes) override { return queue_.Zero(to, bytes); }
  absl::Status Launch(const KernelCall& call) override {
    return queue_.Launch(kernels_[call.kernel], call);
  }
  absl::Status Synchronize() override;
  absl::Status Assign(const AssignCall& call) override;

  // For its communicator.
  [[nodiscard]] const Gpu& gpu() const { return *gpu_; }
  OwnKernels& own_kernels() { return own_.kernels(); }
  // The stream for a collective, which will start after the work so far.
  absl::StatusOr<CUstream> StartCollective();
  // Makes `event` stand for the work so far.
  absl::Status Record(CUevent event);
  // Has the work from now on wait for `event`.
  absl::Status WaitFor(CUevent event);
  // An aborted collective lets its stream go on with wrong numbers, so every wait ends by asking.
  void set_health(std::function<absl::Status()> health) { health_ = std::move(health); }

 private:
  CudaDevice(std::unique_ptr<Gpu> gpu, Owned<CUstream> compute, Transfers transfers);

  absl::StatusOr<OwnCalls::Call> FallbackFor(const MatMulShape& shape);
  template <typename Shape>
  absl::StatusOr<OwnCalls::Call> FallbackFor(const Shape& shape) {
    return own_.Prepare(shape);
  }
  template <typename Library, typename Shape>
  absl::StatusOr<OwnCalls::Call> PrepareWith(std::optional<Library>& library, const Shape& shape);
  // On the stream for copies.
  absl::Status Receive(const Pieces& from, std::byte* to);
  [[nodiscard]] absl::Status Healthy() const { return health_ ? health_() : absl::OkStatus(); }

  const std::unique_ptr<Gpu> gpu_;
  const Driver& driver_;
  DeviceRegions regions_;
  Transfers transfers_;
  DeviceCopies copies_;
  Owned<CUstream> communication_;
  Owned<CUevent> handover_;  // for any one stream's wait on another
  Owned<CUevent> taken_;     // after the last TakeUploaded
  std::vector<Owned<CUmodule>> modules_;
  std::vector<Kernel> kernels_;
  WorkQueue queue_;
  OwnCalls own_;
  std::optional<MatMuls> matmuls_;
  std::optional<NeuralCalls> neural_;
  std::optional<LinearAlgebra> linear_algebra_;
  CallCache<MatMulShape> products_;
  CallCache<ConvolutionShape> convolutions_;
  CallCache<AttentionShape> attentions_;
  CallCache<RoutineShape> transforms_;
  std::function<absl::Status()> health_;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_CUDA_DEVICE_H_
