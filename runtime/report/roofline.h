// What each command of a step computes and moves, and how long a GPU would take at its peak rates.
//
// A command takes the longer of two times: its operations at the peak for their type, and its bytes
// at the memory's bandwidth. So this is an estimate, which leaves out launches, caches,
// collectives, and all that keeps real kernels from the peak.

#ifndef RUNTIME_REPORT_ROOFLINE_H_
#define RUNTIME_REPORT_ROOFLINE_H_

#include <string>
#include <vector>
#include "runtime/report/forecast.h"
#include "runtime/report/traffic.h"

namespace lockstep::runtime {

// Each is for one second.
struct GpuPeaks {
  std::string_view name, title;
  double half, tf32, single;  // operations
  double bytes;
};

std::vector<std::string> KnownGpus();

// In one step of its stage's first device, so over all the rounds of the loops around it. The calls
// of a Repeat are its trips.
struct CommandCost {
  int64_t calls = 0;
  double operations = 0, bytes = 0, seconds = 0;
};

struct Roofline {
  // Without one, the seconds are those of a typical device, and only their ratios mean anything.
  const GpuPeaks* gpu = nullptr;
  // Both are by command, or empty if the forecast lacks sizes.
  std::vector<CommandCost> commands;
  std::vector<StepTraffic> traffic;
  double seconds = 0;          // of the busiest stage
  double outside_seconds = 0;  // of products, convolutions and attention
};

// `gpu` is one of KnownGpus, or empty.
absl::StatusOr<Roofline> EstimateRoofline(const plan::Program& program, const Forecast& forecast,
                                          std::string_view gpu);

// The section of `lockstep inspect`.
std::string DescribeRoofline(const plan::Program& program, const Roofline& roofline,
                             const std::optional<Sizes>& sizes);

}  // namespace lockstep::runtime

#endif  // RUNTIME_REPORT_ROOFLINE_H_
