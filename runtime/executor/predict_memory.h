// What a step will take, found by making the executor's allocations, in its order, with no memory
// behind them. The peak in use is exactly the one that the real allocator will measure.

#ifndef RUNTIME_EXECUTOR_PREDICT_MEMORY_H_
#define RUNTIME_EXECUTOR_PREDICT_MEMORY_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "runtime/device/device.h"
#include "runtime/executor/sizes.h"
#include "runtime/memory/bin_allocator.h"

namespace lockstep::runtime {

// `symbols` has a value for each of the program's Input symbols, and for each Data symbol the value
// that this rank will read. The device is asked only how much workspace its libraries want.
absl::StatusOr<MemoryStats> PredictMemory(const plan::Program& program,
                                          std::span<const int64_t> symbols, RowRange rows,
                                          Device& device, RankPlace place = {});

}  // namespace lockstep::runtime

#endif  // RUNTIME_EXECUTOR_PREDICT_MEMORY_H_
