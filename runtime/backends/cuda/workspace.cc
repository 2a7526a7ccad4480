#include "runtime/backends/cuda/workspace.h"

#include <algorithm>
#include "runtime/backends/cuda/backend.h"
#include "runtime/base/rounding.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;

// Computed in floating point, so that absurd shapes ask for absurd amounts and do not overflow.
int64_t Whole(double bytes) {
  return RoundUp(static_cast<int64_t>(std::min(bytes, 0x1p59)), kCudaBlockAlignment);
}

class Allowance final : public LibraryCall {
 public:
  explicit Allowance(int64_t bytes) : bytes_(bytes) {}
  [[nodiscard]] int64_t workspace_bytes() const override { return bytes_; }
  [[nodiscard]] std::string_view algorithm() const override { return "none"; }
  absl::Status Run(std::span<std::byte* const>, std::byte*) override {
    return absl::InternalError("a model of a GPU cannot run anything");
  }

 private:
  int64_t bytes_;
};

class Model final : public DeviceModel {
 public:
  using Prepared = absl::StatusOr<std::shared_ptr<LibraryCall>>;

  [[nodiscard]] int64_t alignment() const override { return kCudaBlockAlignment; }
  [[nodiscard]] bool asynchronous() const override { return true; }
  Prepared Prepare(const MatMulShape& shape) override {
    return std::make_shared<Allowance>(CudaWorkspace(shape));
  }
  Prepared Prepare(const ConvolutionShape& shape) override {
    return std::make_shared<Allowance>(CudaWorkspace(shape));
  }
  Prepared Prepare(const AttentionShape& shape) override {
    return std::make_shared<Allowance>(CudaWorkspace(shape));
  }
};

}  // namespace

// Room for several float32 copies of the result, up to the 32 MiB that NVIDIA advises for Hopper.
int64_t CudaWorkspace(const MatMulShape& shape) {
  return Whole(std::min(32.0 * kMebibyte,
                        64.0 * ElementsOf(shape.batch) * shape.m * shape.n + kMebibyte / 16.0));
}

// Room for padded copies of the images, and for a filter's gradient in several parts.
int64_t CudaWorkspace(const ConvolutionShape& shape) {
  const double images =
      1.0 * (ElementsOf(shape.input) + ElementsOf(shape.output)) * ByteWidth(shape.dtype);
  return Whole(images + 32.0 * ElementsOf(shape.filter) + 8.0 * kMebibyte);
}

// The gradient that repeats bit for bit keeps that of the scores, in blocks of 64 by 64.
int64_t CudaWorkspace(const AttentionShape& shape) {
  if (!shape.gradient) return kMebibyte;
  const double rows = 1.0 * shape.batch * shape.heads * RoundUp(shape.queries, 128);
  return Whole(rows * (2.0 * RoundUp(shape.keys, 128) + 4.0 * (shape.width + 2)) + kMebibyte);
}

std::unique_ptr<DeviceModel> ModelOfCudaDevice() { return std::make_unique<Model>(); }

}  // namespace lockstep::runtime
