// One rank's arguments to any of the collectives.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_COLLECTIVE_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_COLLECTIVE_H_

#include <span>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "runtime/distributed/collectives/communicator.h"
#include "runtime/distributed/job/transport.h"

namespace lockstep::runtime {

using ReducedBuffers = std::vector<ReducedBuffer>;
using Collective =
    std::variant<ReducedBuffers, GatheredBuffer, ScatteredBuffer, HaloBuffer, AllToAllBuffer>;

// Several ranks' arguments to the same collective.
template <typename Buffer>
using Posted = std::span<const Buffer* const>;

// Whether two ranks' arguments can belong together.
bool Match(const ReducedBuffers& a, const ReducedBuffers& b);
bool Match(const GatheredBuffer& a, const GatheredBuffer& b);
bool Match(const ScatteredBuffer& a, const ScatteredBuffer& b);
bool Match(const HaloBuffer& a, const HaloBuffer& b);
bool Match(const AllToAllBuffer& a, const AllToAllBuffer& b);

// Calls `work` with them as Posted, if they are of one kind and match.
template <typename Work>
absl::Status VisitAlike(Posted<Collective> collectives, const Work& work) {
  return std::visit(
      [&]<typename Buffer>(const Buffer& first) -> absl::Status {
        std::vector<const Buffer*> buffers;
        buffers.reserve(collectives.size());
        for (const Collective* collective : collectives) {
          const Buffer* buffer = buffers.emplace_back(std::get_if<Buffer>(collective));
          if (buffer == nullptr || !Match(first, *buffer)) return SizesDiffer();
        }
        return work(Posted<Buffer>(buffers));
      },
      *collectives[0]);
}

// The memory that the rank at `place` lends to a collective.
std::vector<std::span<const std::byte>> MemoryOf(const Collective& collective, RankPlace place);

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_COLLECTIVE_H_
