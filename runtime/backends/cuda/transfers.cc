#include "runtime/backends/cuda/transfers.h"

#include <algorithm>
#include <cstring>

namespace lockstep::runtime::cuda {
namespace {

constexpr int64_t kBufferBytes = int64_t{4} << 20;

}  // namespace

absl::StatusOr<Transfers> Transfers::Create(const Gpu& gpu) {
  LOCKSTEP_ENTER(gpu);
  Transfers transfers(gpu);
  LOCKSTEP_ASSIGN_OR_RETURN(transfers.stream_, gpu.NewStream(0));
  for (Buffer& buffer : transfers.buffers_) {
    void* pinned = nullptr;
    LOCKSTEP_CUDA(gpu.driver(), cuMemHostAlloc, &pinned, kBufferBytes, 0);
    buffer.bytes = gpu.Own(static_cast<std::byte*>(pinned), gpu.driver().cuMemFreeHost);
    LOCKSTEP_ASSIGN_OR_RETURN(buffer.idle, gpu.NewEvent());
  }
  return transfers;
}

absl::Status Transfers::Upload(const Pieces& from, std::byte* to) {
  for (int64_t sent = 0; sent < from.total(); sent += kBufferBytes) {
    const Buffer& buffer = buffers_[turn_++ % 2];
    const int64_t bytes = std::min(kBufferBytes, from.total() - sent);
    LOCKSTEP_CUDA(*driver_, cuEventSynchronize, buffer.idle.get());
    for (int64_t filled = 0; filled < bytes;) {
      const auto [piece, offset] = std::div(sent + filled, from.bytes);
      const int64_t length = std::min(from.bytes - offset, bytes - filled);
      std::memcpy(buffer.bytes.get() + filled, from.first + piece * from.stride + offset, length);
      filled += length;
    }
    LOCKSTEP_CUDA(*driver_, cuMemcpyHtoDAsync, AddressOf(to + sent), buffer.bytes.get(), bytes,
                  stream());
    LOCKSTEP_CUDA(*driver_, cuEventRecord, buffer.idle.get(), stream());
  }
  return absl::OkStatus();
}

// Each round asks for one part, and then takes the part before it.
absl::Status Transfers::Download(const std::byte* from, std::span<std::byte> host) {
  const auto length = [&](int64_t start) {
    return std::min(kBufferBytes, std::ssize(host) - start);
  };
  for (int64_t start = 0; start < std::ssize(host) + kBufferBytes; start += kBufferBytes) {
    const Buffer& filling = buffers_[turn_++ % 2];
    if (start < std::ssize(host)) {
      LOCKSTEP_CUDA(*driver_, cuMemcpyDtoHAsync, filling.bytes.get(), AddressOf(from + start),
                    length(start), stream());
      LOCKSTEP_CUDA(*driver_, cuEventRecord, filling.idle.get(), stream());
    }
    if (start == 0) continue;
    const Buffer& full = buffers_[turn_ % 2];
    LOCKSTEP_CUDA(*driver_, cuEventSynchronize, full.idle.get());
    std::memcpy(host.data() + start - kBufferBytes, full.bytes.get(), length(start - kBufferBytes));
  }
  return absl::OkStatus();
}

}  // namespace lockstep::runtime::cuda
