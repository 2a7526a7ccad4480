// What a step's collectives and sends move, and along which axis of the mesh.

#ifndef RUNTIME_REPORT_TRAFFIC_H_
#define RUNTIME_REPORT_TRAFFIC_H_

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/executor/sizes.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// A collective or a Send. The Receive that meets a Send is not one.
struct CollectiveCommand {
  uint32_t command;
  std::string kind;
  plan::MeshAxis axis;
  // For each tensor, the sizes whose product is the bytes of all of it.
  std::vector<std::vector<uint32_t>> tensors;

  [[nodiscard]] double Bytes(const Sizes& sizes) const;
};

std::optional<CollectiveCommand> CollectiveAt(const plan::Program& program, uint32_t command);
// For a plan with a mesh, those along an axis of one rank are left out.
std::vector<CollectiveCommand> CollectivesOf(const plan::Program& program, const MeshShape& mesh);

// As a number with `sizes`, and otherwise as an expression.
std::string SpellBytes(const plan::Program& program, const CollectiveCommand& collective,
                       const std::optional<Sizes>& sizes);

// In one step.
struct StepTraffic {
  StepTraffic& operator+=(const StepTraffic& more);

  int64_t times = 0;
  double bytes = 0;  // of the whole tensors
  double sent = 0;   // by one device, with an algorithm that sends the least
};

StepTraffic TrafficOf(const plan::Program& program, const CollectiveCommand& collective,
                      const Sizes& sizes, const MeshShape& mesh, int64_t times);

// Over all the stages, except that `sent` is that of the stage which sends most.
struct AxisTraffic {
  struct Cause {
    std::string kind;
    const plan::Source* source;  // of the first of that line's commands
    StepTraffic traffic;
  };

  plan::MeshAxis axis;
  StepTraffic total;
  std::vector<Cause> causes;  // by line and kind, the largest first
};

// `traffic` is by command. Axes with one rank are left out.
std::vector<AxisTraffic> TrafficByAxis(const plan::Program& program, const MeshShape& mesh,
                                       std::span<const StepTraffic> traffic);

// The sections of `lockstep inspect`. `traffic` is empty if there are no sizes.
std::string DescribeCollectives(const plan::Program& program, const MeshShape& mesh,
                                const std::optional<Sizes>& sizes,
                                std::span<const StepTraffic> traffic);
std::string DescribeTraffic(const plan::Program& program, const MeshShape& mesh,
                            std::span<const StepTraffic> traffic);

}  // namespace lockstep::runtime

#endif  // RUNTIME_REPORT_TRAFFIC_H_
