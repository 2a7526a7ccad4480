// Each device's memory for a plan, at the sizes and the assignment that a user names.

#ifndef RUNTIME_REPORT_FORECAST_H_
#define RUNTIME_REPORT_FORECAST_H_

#include <optional>
#include <string>
#include <vector>
#include "runtime/executor/predict_memory.h"
#include "runtime/session/device_assignment.h"

namespace lockstep::runtime {

struct ForecastOptions {
  std::vector<std::string> sizes;  // each is NAME=N
  std::optional<int64_t> batch_size;
  std::string devices;           // empty for those of one replica
  std::optional<int64_t> ranks;  // in place of `devices`
  std::string split;
  std::string mesh;  // empty for the plan's own sizes
};

struct Forecast {
  DeviceAssignment assignment;
  // The symbols that still need a value. If there are any, the rest is empty.
  std::vector<uint32_t> missing;
  std::vector<int64_t> symbols;
  std::string given;  // such as "n = 8, t = 128"
  std::vector<RowRange> rows;
  std::vector<MemoryForecast> ranks;  // Only the first with the highest peak keeps its timeline.
};

absl::StatusOr<Forecast> ForecastMemory(const plan::Program& program,
                                        const ForecastOptions& options);

// A table of the flags that would give the missing sizes.
std::string AskForSizes(const plan::Program& program, const Forecast& forecast);

// Gives the size that a step would read the value that the forecast takes for it.
absl::Status SetAsForecast(const plan::ReadSize& read, const Forecast& forecast, Sizes& sizes);

// The sizes of the first device, in its first micro-batch.
absl::StatusOr<Sizes> FirstSizes(const plan::Program& program, const Forecast& forecast);

}  // namespace lockstep::runtime

#endif  // RUNTIME_REPORT_FORECAST_H_
