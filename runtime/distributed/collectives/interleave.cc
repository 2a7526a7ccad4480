#include "runtime/distributed/collectives/interleave.h"

#include <algorithm>

#include "runtime/distributed/job/transport.h"

namespace lockstep::runtime {

absl::Status Interleave(std::span<const GatheredBuffer> parts, std::span<std::byte> to) {
  const int64_t outer = parts[0].outer;
  int64_t bytes = 0;
  for (const GatheredBuffer& part : parts) {
    if (part.outer != outer) return SizesDiffer();
    bytes += outer * part.piece;
  }
  if (bytes > std::ssize(to)) return SizesDiffer();
  std::byte* next = to.data();
  for (int64_t row = 0; row < outer; ++row) {
    for (const GatheredBuffer& part : parts) {
      next = std::copy_n(part.from + row * part.piece, part.piece, next);
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
