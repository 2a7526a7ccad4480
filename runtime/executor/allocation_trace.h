// The allocations of one rank's step, with their sizes, before any allocator has placed them.
//
// Ranks whose traces are equal need the same memory. A loop appears with only as many trips as can
// differ, so a trace is about as long as the rank's commands.

#ifndef RUNTIME_EXECUTOR_ALLOCATION_TRACE_H_
#define RUNTIME_EXECUTOR_ALLOCATION_TRACE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/backends/common/device.h"
#include "runtime/executor/pipeline.h"
#include "runtime/executor/sizes.h"

namespace lockstep::runtime {

enum class MemoryKind : uint8_t { kWeights, kGradients, kOptimizer, kActivations, kWorkspace };

// As the value of a Data symbol: the most that the plan knows it can be.
inline constexpr int64_t kAtBound = INT64_MIN;

struct MemoryQuestion {
  // A value for each of the program's Input symbols, and for each Data symbol that this rank reads.
  std::span<const int64_t> symbols;
  RowRange rows;
  MeshPlace place;
  // For a session in progress: what it holds between steps, apart from any block for the next
  // batch, and the size of that block.
  std::optional<int64_t> resident;
  int64_t staging = 0;
};

struct AllocationTrace {
  enum class Action : uint8_t {
    kHold,  // until the end
    kAllocate,
    kFree,
    kBorrow,  // for one command
    kSend,
    kFinishSends,
    kRunLoop,  // the next of `loops`
  };

  struct Event {
    Action action;
    MemoryKind kind = MemoryKind::kActivations;
    uint32_t command = 0;  // which names the buffer or the lane
    uint32_t buffer = 0;
    int64_t bytes = 0;
  };
  using Events = std::vector<Event>;

  // A PipelineLoop. Without a Turn, the second halves are empty.
  struct Loop {
    int64_t trips = 0;
    int64_t ahead = 0;
    std::vector<uint32_t> carried;
    std::array<Events, 2> last;   // the halves of the last trip
    std::array<Events, 2> other;  // and of every other
  };

  // Equal traces of one program have equal fingerprints, and others almost surely do not.
  [[nodiscard]] uint64_t Fingerprint() const;

  int stage = 0;
  Events events;
  std::vector<Loop> loops;
  // A size was taken at its bound, or the data may skip some commands.
  bool bounded = false;
};

absl::StatusOr<AllocationTrace> TraceAllocations(const plan::Program& program,
                                                 const MemoryQuestion& question,
                                                 DeviceModel& device);

}  // namespace lockstep::runtime

#endif  // RUNTIME_EXECUTOR_ALLOCATION_TRACE_H_
