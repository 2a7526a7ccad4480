// What a step will take, found by making the executor's allocations, in its order, with no memory
// behind them. The peak in use is exactly the one that the real allocator will measure.

#ifndef RUNTIME_EXECUTOR_PREDICT_MEMORY_H_
#define RUNTIME_EXECUTOR_PREDICT_MEMORY_H_

#include <array>
#include <vector>
#include "runtime/backends/common/device.h"
#include "runtime/executor/allocation_trace.h"
#include "runtime/memory/bin_allocator.h"

namespace lockstep::runtime {

// What is in use, by kind, once a command has allocated.
struct MemoryMoment {
  uint32_t command;
  std::array<int64_t, 5> by_kind;
};

struct MemoryForecast {
  MemoryStats stats;
  std::array<int64_t, 5> by_kind{};  // at the peak, so they add up to it
  uint32_t peak_command = 0;
  std::vector<MemoryMoment> timeline;  // of a loop, only the first trips and the last
  // A size was taken at its bound, or the data may skip some commands, so the peak may be lower.
  bool bounded = false;
};

absl::StatusOr<MemoryForecast> PredictMemory(const plan::Program& program,
                                             const MemoryQuestion& question, DeviceModel& device);

// The second half of PredictMemory, which is the slower for a long pipeline.
absl::StatusOr<MemoryForecast> ReplayAllocations(const plan::Program& program,
                                                 const AllocationTrace& trace, int64_t alignment);

}  // namespace lockstep::runtime

#endif  // RUNTIME_EXECUTOR_PREDICT_MEMORY_H_
