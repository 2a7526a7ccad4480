#include "runtime/backends/cuda/cuda_device.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "runtime/backends/cuda/fft.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime::cuda {
namespace {

constexpr size_t kCallsAGeneration = 1024;
// Each of cuFFT's plans holds tables in the GPU's memory.
constexpr size_t kTransformsAGeneration = 64;

template <typename T>
std::span<std::byte> BytesOf(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaDevice>> CudaDevice::Open(int index) {
  LOCKSTEP_ASSIGN_OR_RETURN(std::unique_ptr<Gpu> gpu, Gpu::Open(index));
  LOCKSTEP_ASSIGN_OR_RETURN(Owned<CUstream> compute, gpu->NewStream(0));
  LOCKSTEP_ASSIGN_OR_RETURN(Transfers transfers, Transfers::Create(*gpu));
  std::unique_ptr<CudaDevice> device(
      new CudaDevice(std::move(gpu), std::move(compute), std::move(transfers)));
  LOCKSTEP_ASSIGN_OR_RETURN(device->communication_,
                            device->gpu().NewStream(kCommunicationPriority));
  LOCKSTEP_ASSIGN_OR_RETURN(device->handover_, device->gpu().NewEvent());
  LOCKSTEP_ASSIGN_OR_RETURN(device->taken_, device->gpu().NewEvent());
  return device;
}

CudaDevice::CudaDevice(std::unique_ptr<Gpu> gpu, Owned<CUstream> compute, Transfers transfers)
    : gpu_(std::move(gpu)),
      driver_(gpu_->driver()),
      regions_(*gpu_, [this] { Synchronize().IgnoreError(); }),
      transfers_(std::move(transfers)),
      copies_(*gpu_),
      queue_(*gpu_, std::move(compute)),
      own_(*gpu_, queue_),
      products_(kCallsAGeneration),
      convolutions_(kCallsAGeneration),
      attentions_(kCallsAGeneration),
      transforms_(kTransformsAGeneration) {}

CudaDevice::~CudaDevice() {
  const ContextGuard entered = gpu_->Enter();
  Synchronize().IgnoreError();
  queue_.Forget();
}

template <typename Library, typename Shape>
absl::StatusOr<OwnCalls::Call> CudaDevice::PrepareWith(std::optional<Library>& library,
                                                       const Shape& shape) {
  if (!Library::Serves(shape)) return own_.Prepare(shape);
  LOCKSTEP_ENTER(*gpu_);
  if (!library) {
    LOCKSTEP_ASSIGN_OR_RETURN(library, Library::Create(*gpu_, queue_));
  }
  LOCKSTEP_ASSIGN_OR_RETURN(OwnCalls::Call fallback, FallbackFor(shape));
  return own_.WithFallback(CatchExceptions([&] { return library->Prepare(shape); }),
                           std::move(fallback));
}

// What cuBLASLt refuses is most likely the epilogue, and the product is most of the work.
absl::StatusOr<OwnCalls::Call> CudaDevice::FallbackFor(const MatMulShape& shape) {
  MatMulShape bare = shape;
  bare.bias = bare.relu = false;
  bare.epilogue = plan::Epilogue::None;
  if (bare == shape) return own_.Prepare(shape);
  LOCKSTEP_ASSIGN_OR_RETURN(const OwnCalls::Call product, PrepareWith(matmuls_, bare));
  return own_.Prepare(shape, product);
}

CudaDevice::Prepared CudaDevice::Prepare(const MatMulShape& shape) {
  return products_.Get(shape, [&](const MatMulShape& key) -> Prepared {
    LOCKSTEP_ASSIGN_OR_RETURN(const OwnCalls::Call product, PrepareWith(matmuls_, key));
    return key.relu ? own_.WithRelu(key, product) : product;
  });
}

CudaDevice::Prepared CudaDevice::Prepare(const ConvolutionShape& shape) {
  return convolutions_.Get(shape,
                           [&](const auto& key) -> Prepared { return PrepareWith(neural_, key); });
}

CudaDevice::Prepared CudaDevice::Prepare(const AttentionShape& shape) {
  if (shape.dtype == plan::DType::F32 || shape.width > 256 || shape.width % 8 != 0) {
    return absl::UnimplementedError(
        "a GPU fuses attention in half precision, for widths that are multiples of 8 up to 256");
  }
  return attentions_.Get(shape,
                         [&](const auto& key) -> Prepared { return PrepareWith(neural_, key); });
}

CudaDevice::Prepared CudaDevice::Prepare(const RoutineShape& shape) {
  if (shape.is_fft()) {
    return transforms_.Get(shape, [&](const auto& key) { return PrepareFft(*gpu_, queue_, key); });
  }
  if (!linear_algebra_) {
    LOCKSTEP_ASSIGN_OR_RETURN(linear_algebra_, LinearAlgebra::Create(*gpu_, queue_));
  }
  return linear_algebra_->Prepare(shape);
}

absl::StatusOr<uint32_t> CudaDevice::LoadKernels(const plan::Program& program) {
  const std::string_view target = TextOf(program.target()->name());
  const std::span<const uint8_t> code = SpanOf(program.code());
  int oldest = 0;
  if (program.target()->backend() != plan::Backend::Cuda ||
      !absl::SimpleAtoi(absl::StripPrefix(target, "sm_"), &oldest) || code.empty() ||
      code.back() != 0) {
    return Invalid("the plan has no code for a GPU; compile it with --target cuda");
  }
  if (gpu_->facts().architecture < oldest) {
    return Invalid("the ", gpu_->facts().name, " is sm_", gpu_->facts().architecture,
                   ", but the plan needs ", target, " or later");
  }
  LOCKSTEP_ENTER(*gpu_);
  LOCKSTEP_ASSIGN_OR_RETURN(Owned<CUmodule> loaded, gpu_->LoadModule(code.data()));
  CUmodule module = modules_.emplace_back(std::move(loaded)).get();
  const auto first = static_cast<uint32_t>(kernels_.size());
  for (const plan::Kernel* kernel : *program.kernels()) {
    CUfunction function = nullptr;
    LOCKSTEP_CUDA(driver_, cuModuleGetFunction, &function, module, kernel->name()->c_str());
    kernels_.push_back({function, kernel->threads()});
  }
  return first;
}

absl::Status CudaDevice::Receive(const Pieces& from, std::byte* to) {
  return from.gpu ? copies_.Pack(from, to, transfers_.stream()) : transfers_.Upload(from, to);
}

absl::Status CudaDevice::Upload(const Pieces& from, std::byte* to) {
  LOCKSTEP_ENTER(*gpu_);
  LOCKSTEP_RETURN_IF_ERROR(queue_.Flush());
  LOCKSTEP_RETURN_IF_ERROR(gpu_->Order(queue_.stream(), handover_.get(), transfers_.stream()));
  LOCKSTEP_RETURN_IF_ERROR(Receive(from, to));
  return gpu_->Order(transfers_.stream(), handover_.get(), queue_.stream());
}

absl::Status CudaDevice::UploadAhead(const Pieces& from, std::byte* to) {
  LOCKSTEP_ENTER(*gpu_);
  LOCKSTEP_RETURN_IF_ERROR(queue_.Flush());
  LOCKSTEP_CUDA(driver_, cuStreamWaitEvent, transfers_.stream(), taken_.get(), 0);
  return Receive(from, to);
}

absl::Status CudaDevice::TakeUploaded(const std::byte* from, std::byte* to, int64_t bytes) {
  LOCKSTEP_ENTER(*gpu_);
  LOCKSTEP_RETURN_IF_ERROR(queue_.Flush());
  LOCKSTEP_RETURN_IF_ERROR(gpu_->Order(transfers_.stream(), handover_.get(), queue_.stream()));
  if (bytes > 0)
    LOCKSTEP_CUDA(driver_, cuMemcpyDtoDAsync, AddressOf(to), AddressOf(from), bytes,
                  queue_.stream());
  LOCKSTEP_CUDA(driver_, cuEventRecord, taken_.get(), queue_.stream());
  return absl::OkStatus();
}

absl::Status CudaDevice::Download(const std::byte* from, std::span<std::byte> host) {
  LOCKSTEP_ENTER(*gpu_);
  LOCKSTEP_RETURN_IF_ERROR(queue_.Flush());
  LOCKSTEP_RETURN_IF_ERROR(gpu_->Order(queue_.stream(), handover_.get(), transfers_.stream()));
  LOCKSTEP_RETURN_IF_ERROR(transfers_.Download(from, host));
  return Healthy();
}

absl::Status CudaDevice::Synchronize() {
  const ContextGuard entered = gpu_->Enter();
  absl::Status status = queue_.Flush();
  for (CUstream stream : {queue_.stream(), transfers_.stream(), communication_.get()}) {
    if (stream != nullptr)
      status.Update(StatusOf(driver_, driver_.cuStreamSynchronize(stream), "work on the GPU"));
  }
  return status.ok() ? Healthy() : status;
}

absl::Status CudaDevice::Assign(const AssignCall& call) {
  std::vector<float> cost(call.rows * call.targets * call.queries);
  std::vector<int64_t> count(call.rows);
  std::vector<int64_t> out(call.rows * call.targets);
  LOCKSTEP_RETURN_IF_ERROR(Download(reinterpret_cast<const std::byte*>(call.cost), BytesOf(cost)));
  LOCKSTEP_RETURN_IF_ERROR(
      Download(reinterpret_cast<const std::byte*>(call.count), BytesOf(count)));
  LOCKSTEP_RETURN_IF_ERROR(SolveAssignments({cost.data(), count.data(), out.data(), call.rows,
                                             call.targets, call.queries, call.first_row}));
  return Upload({BytesOf(out).data(), std::ssize(BytesOf(out))},
                reinterpret_cast<std::byte*>(call.out));
}

absl::StatusOr<CUstream> CudaDevice::StartCollective() {
  LOCKSTEP_ENTER(*gpu_);
  LOCKSTEP_RETURN_IF_ERROR(queue_.Flush());
  LOCKSTEP_RETURN_IF_ERROR(gpu_->Order(queue_.stream(), handover_.get(), communication_.get()));
  return communication_.get();
}

absl::Status CudaDevice::Record(CUevent event) {
  LOCKSTEP_ENTER(*gpu_);
  LOCKSTEP_RETURN_IF_ERROR(queue_.Flush());
  LOCKSTEP_CUDA(driver_, cuEventRecord, event, queue_.stream());
  return absl::OkStatus();
}

absl::Status CudaDevice::WaitFor(CUevent event) {
  LOCKSTEP_ENTER(*gpu_);
  LOCKSTEP_RETURN_IF_ERROR(queue_.Flush());
  LOCKSTEP_CUDA(driver_, cuStreamWaitEvent, queue_.stream(), event, 0);
  return absl::OkStatus();
}

}  // namespace lockstep::runtime::cuda
