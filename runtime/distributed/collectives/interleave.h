// The copying of an allgather in the host's memory.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_INTERLEAVE_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_INTERLEAVE_H_

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "runtime/distributed/collectives/communicator.h"

namespace lockstep::runtime {

// Makes `to` [outer, the parts' pieces one after another]. The parts' own `to` are not used.
absl::Status Interleave(std::span<const GatheredBuffer> parts, std::span<std::byte> to);

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_INTERLEAVE_H_
