// Copies between the host and the shares of a state that ranks hold on their devices.
//
// A device only ever copies consecutive bytes, a few megabytes at a time if the share is strided.
// The host picks them apart or puts them together.

#ifndef RUNTIME_SESSION_HELD_SHARE_H_
#define RUNTIME_SESSION_HELD_SHARE_H_

#include <span>

#include "runtime/backends/common/device.h"
#include "runtime/plan/share.h"

namespace lockstep::runtime {

struct HeldShare {
  Device* device;
  std::byte* data;
  Share share;
};

// Fills in as much of `wanted` as the holders have, and returns how many bytes that is. No two of
// them may hold the same byte.
absl::StatusOr<int64_t> ReadFrom(std::span<const HeldShare> holders, const Share& wanted,
                                 std::span<std::byte> bytes);

// `given` is a range of the whole, or consecutive bytes of some rank's share of the same state.
absl::Status WriteTo(const HeldShare& holder, const Share& given, std::span<const std::byte> bytes);

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_HELD_SHARE_H_
