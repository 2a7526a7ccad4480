// The float32 library calls that the CPU back end makes itself. docs/cpu.md says why.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_CALLS_H_
#define RUNTIME_BACKENDS_CPU_DENSE_CALLS_H_

#include <memory>
#include <vector>

#include "runtime/backends/common/device.h"
#include "runtime/backends/cpu/dense/routines.h"

namespace lockstep::runtime::dense {

struct Team {
  // With fewer multiplications than this, starting the other threads costs more than it saves.
  [[nodiscard]] int ThreadsFor(double multiplications) const {
    return multiplications < 100'000 ? 1 : threads;
  }

  const Routines& routines;
  int threads;
  // Memory that kernels will soon go through. A packed product takes it, and fetches it meanwhile.
  std::vector<std::span<const std::byte>>* expected = nullptr;
};

class Call : public LibraryCall {
 public:
  [[nodiscard]] int64_t workspace_bytes() const final {
    return workspace_floats_ * int64_t{sizeof(float)};
  }
  absl::Status Run(std::span<std::byte* const> tensors, std::byte* workspace) final {
    absl::InlinedVector<float*, 14> floats;
    for (std::byte* tensor : tensors) floats.push_back(reinterpret_cast<float*>(tensor));
    Compute(floats, reinterpret_cast<float*>(workspace));
    return absl::OkStatus();
  }

 protected:
  virtual void Compute(std::span<float* const> tensors, float* workspace) const = 0;

  // Sets aside part of the workspace, and returns where it starts.
  int64_t Reserve(int64_t floats) {
    return std::exchange(workspace_floats_,
                         workspace_floats_ + (floats + kLine - 1) / kLine * kLine);
  }

 private:
  int64_t workspace_floats_ = 0;
};

std::shared_ptr<LibraryCall> PrepareMatMul(const Team& team, const MatMulShape& shape);
std::shared_ptr<LibraryCall> PreparePackedMatMul(const Team& team, const MatMulShape& shape);
std::shared_ptr<LibraryCall> PrepareAttention(const Team& team, const AttentionShape& shape);

// Each is null unless the convolution is of its kind.
std::shared_ptr<LibraryCall> PreparePointwise(const Team& team, const ConvolutionShape& shape);
std::shared_ptr<LibraryCall> PrepareDepthwise(const Team& team, const ConvolutionShape& shape);
std::shared_ptr<LibraryCall> PrepareWinograd(const Team& team, const ConvolutionShape& shape);
std::shared_ptr<LibraryCall> PrepareUnfolded(const Team& team, const ConvolutionShape& shape);

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_CALLS_H_
