#include "runtime/backends/cpu/cpu_device.h"

#include <algorithm>
#include <cstring>

#include "runtime/backends/common/call_cache.h"
#include "runtime/backends/cpu/bfloat16.h"
#include "runtime/backends/cpu/convolution.h"
#include "runtime/backends/cpu/dense/calls.h"
#include "runtime/backends/cpu/fft.h"
#include "runtime/backends/cpu/kernel_library.h"
#include "runtime/backends/cpu/linear_algebra.h"
#include "runtime/backends/cpu/long_sums.h"
#include "runtime/backends/cpu/onednn.h"
#include "runtime/backends/cpu/parallel.h"
#include "runtime/backends/cpu/widen.h"
#include "runtime/base/status.h"
#include "runtime/memory/host_regions.h"

namespace lockstep::runtime {
namespace {

// Below these, starting the other threads costs more than it saves.
constexpr int64_t kParallelCost = 10'000;
constexpr int64_t kParallelBytes = int64_t{128} << 10;
// Below this, a thread's data is likely to be in its own cache.
constexpr int64_t kBalancedCost = 2'000'000;

constexpr size_t kCallsAGeneration = 1024;

// From each tensor's first element to its last.
Dims ElementsSpanned(const MatMulShape& shape) {
  const auto span = [&](const Dims& strides, int64_t rows, int64_t columns) {
    Dims extents = shape.batch;
    extents.insert(extents.end(), {rows, columns});
    int64_t elements = 1;
    for (size_t axis = 0; axis < extents.size(); ++axis) {
      elements += (extents[axis] - 1) * strides[axis];
    }
    return elements;
  };
  Dims spans = {span(shape.a_strides, shape.m, shape.k), span(shape.b_strides, shape.k, shape.n)};
  if (shape.bias) spans.push_back(shape.n);
  spans.push_back(ElementsOf(shape.batch) * shape.m * shape.n);
  return spans;
}

// A sequence is an image one pixel high.
ConvolutionShape AsImage(ConvolutionShape shape) {
  if (shape.strides.size() != 1) return shape;
  for (Dims* tensor : {&shape.input, &shape.output}) tensor->insert(tensor->begin() + 1, 1);
  shape.filter.insert(shape.filter.begin() + 2, 1);
  for (Dims* steps : {&shape.strides, &shape.dilations}) steps->insert(steps->begin(), 1);
  shape.padding.insert(shape.padding.begin(), 0);
  return shape;
}

template <typename Shape>
Shape AsFloat32(Shape shape) {
  shape.dtype = plan::DType::F32;
  return shape;
}

class CpuDevice final : public Device {
 public:
  using Prepared = absl::StatusOr<std::shared_ptr<LibraryCall>>;

  CpuDevice(int threads, BFloat16Route route)
      : threads_(threads), route_(route), library_(threads) {}

  RegionSource& regions() override { return regions_; }

  absl::StatusOr<uint32_t> LoadKernels(const plan::Program& program) override {
    LOCKSTEP_ASSIGN_OR_RETURN(libraries_.emplace_back(), KernelLibrary::Load(program));
    const auto first = static_cast<uint32_t>(kernels_.size());
    for (uint32_t i = 0; i < program.kernels()->size(); ++i)
      kernels_.push_back(libraries_.back()->function(i));
    return first;
  }

  absl::Status Upload(const Pieces& from, std::byte* to) override {
    if (from.gpu) {
      return Invalid("it is on cuda:", *from.gpu,
                     ", but the plan runs on CPUs; copy it to the host first");
    }
    if (from.bytes == 0) return absl::OkStatus();
    if (from.count == 1) return Copy(from.first, to, from.bytes);
    for (int64_t piece = 0; piece < from.count; ++piece) {
      std::memcpy(to + piece * from.bytes, from.first + piece * from.stride, from.bytes);
    }
    return absl::OkStatus();
  }

  absl::Status Download(const std::byte* from, std::span<std::byte> host) override {
    std::copy_n(from, host.size(), host.data());
    return absl::OkStatus();
  }

  absl::Status Copy(const std::byte* from, std::byte* to, int64_t bytes) override {
    if (from == to) return absl::OkStatus();
    ParallelFor(bytes < kParallelBytes ? 1 : threads_, bytes, [&](int, int64_t begin, int64_t end) {
      std::memcpy(to + begin, from + begin, end - begin);
    });
    return absl::OkStatus();
  }

  absl::Status Zero(std::byte* to, int64_t bytes) override {
    ParallelFor(bytes < kParallelBytes ? 1 : threads_, bytes,
                [&](int, int64_t begin, int64_t end) { std::memset(to + begin, 0, end - begin); });
    return absl::OkStatus();
  }

  absl::Status Launch(const KernelCall& call) override {
    const KernelLibrary::Function kernel = kernels_[call.kernel];
    (call.cost < kBalancedCost ? ParallelFor : BalancedFor)(
        call.cost < kParallelCost ? 1 : threads_, call.work_items,
        [&](int, int64_t begin, int64_t end) {
          kernel(call.buffers.data(), call.sizes.data(), call.faults, begin, end);
        });
    return absl::OkStatus();
  }

  absl::Status Synchronize() override { return absl::OkStatus(); }

  void Expect(std::span<const std::span<const std::byte>> memory) override {
    expected_.assign(memory.begin(), memory.end());
  }

  absl::Status Assign(const AssignCall& call) override { return SolveAssignments(call); }

  Prepared Prepare(const MatMulShape& shape) override {
    if (shape.wide || shape.epilogue != plan::Epilogue::None)
      return absl::UnimplementedError("a CPU's products have no wide result and no epilogue");
    return matmuls_.Get(shape, [&](const MatMulShape& key) -> Prepared {
      if (key.packed) return dense::PreparePackedMatMul(team_, key);
      if (std::shared_ptr<LibraryCall> call = BFloat16Call(key)) return call;
      const auto whole = [&](const MatMulShape& part) { return dense::PrepareMatMul(team_, part); };
      LOCKSTEP_ASSIGN_OR_RETURN(const std::shared_ptr<LibraryCall> call,
                                SplitLongSums(AsFloat32(key), whole));
      return key.dtype == plan::DType::F32 ? call
                                           : Widen(call, key.dtype, ElementsSpanned(key), threads_);
    });
  }

  Prepared Prepare(const ConvolutionShape& shape) override {
    return convolutions_.Get(shape, [&](const ConvolutionShape& key) -> Prepared {
      if (std::shared_ptr<LibraryCall> call = BFloat16Call(key)) return call;
      LOCKSTEP_ASSIGN_OR_RETURN(const std::shared_ptr<LibraryCall> call, InFloat32(AsFloat32(key)));
      Dims elements = {ElementsOf(key.input), ElementsOf(key.filter), ElementsOf(key.output)};
      ToCallOrder(key.kind, std::span(elements));
      return key.dtype == plan::DType::F32 ? call : Widen(call, key.dtype, elements, threads_);
    });
  }

  Prepared Prepare(const AttentionShape& shape) override {
    if (shape.dtype != plan::DType::F32)
      return absl::UnimplementedError("a CPU fuses attention only in float32");
    return dense::PrepareAttention(team_, shape);
  }

  Prepared Prepare(const RoutineShape& shape) override {
    if (shape.is_fft()) return PrepareFft(shape, threads_);
    return PrepareLinearAlgebra(shape, threads_);
  }

 private:
  // Null if the call is to be made in float32.
  template <typename Shape>
  [[nodiscard]] std::shared_ptr<LibraryCall> BFloat16Call(const Shape& shape) const {
    if (shape.dtype != plan::DType::BF16 || route_ != BFloat16Route::kOneDnn) return nullptr;
    return PrepareBFloat16(library_, shape);
  }

  // Null if the convolution is one for oneDNN.
  [[nodiscard]] std::shared_ptr<LibraryCall> OwnCall(const ConvolutionShape& shape) const {
    const ConvolutionShape image = AsImage(shape);
    for (const auto prepare : {dense::PreparePointwise, dense::PrepareDepthwise,
                               dense::PrepareWinograd, dense::PrepareUnfolded}) {
      if (std::shared_ptr<LibraryCall> call = prepare(team_, image)) return call;
    }
    return nullptr;
  }

  Prepared InFloat32(const ConvolutionShape& shape) {
    const auto whole = [&](const ConvolutionShape& part) -> Prepared {
      if (std::shared_ptr<LibraryCall> call = OwnCall(part)) return call;
      return PrepareConvolution(library_, part);
    };
    return SplitLongSums(shape, /*sequential=*/OwnCall(shape) == nullptr, whole);
  }

  const int threads_;
  const BFloat16Route route_;
  std::vector<std::span<const std::byte>> expected_;
  const dense::Team team_{dense::HostRoutines(), threads_, &expected_};
  HostRegions regions_;
  OneDnn library_;
  std::vector<std::unique_ptr<KernelLibrary>> libraries_;
  std::vector<KernelLibrary::Function> kernels_;
  CallCache<MatMulShape> matmuls_{kCallsAGeneration};
  CallCache<ConvolutionShape> convolutions_{kCallsAGeneration};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(int threads) {
  return OpenCpuDevice(
      threads, HasBFloat16Instructions() ? BFloat16Route::kOneDnn : BFloat16Route::kWidened);
}

absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(int threads, BFloat16Route route) {
  return CatchExceptions([&]() -> absl::StatusOr<std::unique_ptr<Device>> {
    return std::make_unique<CpuDevice>(threads, route);
  });
}

}  // namespace lockstep::runtime
