#include "runtime/session/held_share.h"

#include <vector>

#include "runtime/base/status.h"

namespace lockstep::runtime {

absl::StatusOr<int64_t> ReadFrom(std::span<const HeldShare> holders, const Share& wanted,
                                 std::span<std::byte> bytes) {
  if (wanted.empty()) return 0;
  for (const auto& [device, data, share] : holders) {
    if (!share.Contains(wanted)) continue;
    LOCKSTEP_RETURN_IF_ERROR(device->Download(data + share.OffsetOf(wanted), bytes));
    return wanted.bytes();
  }
  int64_t found = 0;
  std::vector<std::byte> staged;
  for (const auto& [device, data, share] : holders) {
    for (const Share& chunk : share.Within(wanted.Extent()).Chunks()) {
      staged.resize(chunk.bytes());
      LOCKSTEP_RETURN_IF_ERROR(device->Download(data + share.OffsetOf(chunk), staged));
      found += CopyCommon(chunk, staged, wanted, bytes);
    }
  }
  return found;
}

absl::Status WriteTo(const HeldShare& holder, const Share& given,
                     std::span<const std::byte> bytes) {
  const auto& [device, data, share] = holder;
  const Share own = share.Within(given.Extent());
  if (own.empty()) return absl::OkStatus();
  if (given.Contains(own)) {
    const std::byte* from = bytes.data() + given.OffsetOf(own);
    std::byte* to = data + share.OffsetOf(own);
    // They are the same for lent memory.
    return from == to ? absl::OkStatus() : device->Upload({from, own.bytes()}, to);
  }
  // The shares of two ranks along the tensor axis interleave, and have nothing in common.
  if (given.Extent().bytes != given.bytes()) return absl::OkStatus();
  std::vector<std::byte> staged;
  for (const Share& chunk : own.Chunks()) {
    staged.resize(chunk.bytes());
    CopyCommon(given, bytes, chunk, staged);
    LOCKSTEP_RETURN_IF_ERROR(
        device->Upload({staged.data(), chunk.bytes()}, data + share.OffsetOf(chunk)));
  }
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
