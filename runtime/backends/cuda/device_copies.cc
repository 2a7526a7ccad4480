#include "runtime/backends/cuda/device_copies.h"

namespace lockstep::runtime::cuda {
namespace {

// The driver limits a strided copy's pitch. This is far below the limit, and pieces that lie
// further apart are few enough to be copied one by one.
constexpr int64_t kMostPitch = int64_t{16} << 20;

}  // namespace

absl::StatusOr<CUcontext> DeviceCopies::ContextOf(int index) {
  if (!sources_.contains(index)) {
    LOCKSTEP_ASSIGN_OR_RETURN(std::unique_ptr<Gpu> source, Gpu::Open(index));
    gpu_.TryPeerAccess(*source);
    sources_[index] = std::move(source);
  }
  return sources_.at(index)->context();
}

absl::Status DeviceCopies::Enqueue(const Pieces& from, std::byte* to, CUstream stream) {
  LOCKSTEP_ASSIGN_OR_RETURN(CUcontext source, ContextOf(*from.gpu));
  const auto copy = [&](const std::byte* start, std::byte* target, int64_t bytes) {
    if (source == gpu_.context()) {
      LOCKSTEP_CUDA(driver_, cuMemcpyDtoDAsync, AddressOf(target), AddressOf(start), bytes, stream);
    } else {
      LOCKSTEP_CUDA(driver_, cuMemcpyPeerAsync, AddressOf(target), gpu_.context(), AddressOf(start),
                    source, bytes, stream);
    }
    return absl::OkStatus();
  };
  if (from.count == 1 || from.stride == from.bytes) return copy(from.first, to, from.total());
  if (from.stride > kMostPitch) {
    for (int64_t i = 0; i < from.count; ++i)
      LOCKSTEP_RETURN_IF_ERROR(copy(from.first + i * from.stride, to + i * from.bytes, from.bytes));
    return absl::OkStatus();
  }
  const auto width = static_cast<size_t>(from.bytes);
  const auto height = static_cast<size_t>(from.count);
  const CUDA_MEMCPY3D_PEER strided = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                      .srcDevice = AddressOf(from.first),
                                      .srcContext = source,
                                      .srcPitch = static_cast<size_t>(from.stride),
                                      .srcHeight = height,
                                      .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                      .dstDevice = AddressOf(to),
                                      .dstContext = gpu_.context(),
                                      .dstPitch = width,
                                      .dstHeight = height,
                                      .WidthInBytes = width,
                                      .Height = height,
                                      .Depth = 1};
  LOCKSTEP_CUDA(driver_, cuMemcpy3DPeerAsync, &strided, stream);
  return absl::OkStatus();
}

absl::Status DeviceCopies::Pack(const Pieces& from, std::byte* to, CUstream stream) {
  if (from.total() == 0) return absl::OkStatus();
  absl::Status status = Enqueue(from, to, stream);
  status.Update(StatusOf(driver_, driver_.cuStreamSynchronize(stream), "work on the GPU"));
  return WithContext(absl::StrCat("cannot copy from cuda:", *from.gpu), status);
}

}  // namespace lockstep::runtime::cuda
