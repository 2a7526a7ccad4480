// What each stage of a pipeline holds and does, and how long it waits for the others.
//
// The waits come from playing the stages against each other, in the executor's order, with each
// command taking the time that the roofline gives it. Sends and collectives take none.

#ifndef RUNTIME_REPORT_STAGE_REPORT_H_
#define RUNTIME_REPORT_STAGE_REPORT_H_

#include <string>
#include <vector>

#include "runtime/report/roofline.h"

namespace lockstep::runtime {

struct StageReport {
  struct Stage {
    // Those whose weights it holds and uses, each named by the outermost module that no other stage
    // has a part of. Numbered siblings are joined, as in "layers.0-7".
    std::vector<std::string> modules;
    int64_t weight_bytes = 0;  // before any other axis divides them
    double operations = 0;     // of its first device
    double seconds = 0;
  };

  // The share of a step for which a stage waits, and the mean of that.
  [[nodiscard]] double Idle(const Stage& stage) const;
  [[nodiscard]] double Idle() const;
  // A stage's share of all the work.
  [[nodiscard]] double Work(const Stage& stage) const;

  std::vector<Stage> stages;  // none without a pipeline
  double seconds = 0;         // of the whole step; 0 if the roofline lacks sizes
};

StageReport ReportStages(const plan::Program& program, const Roofline& roofline);

// The section of `lockstep inspect`.
std::string DescribeStages(const plan::Program& program, const Roofline& roofline);

}  // namespace lockstep::runtime

#endif  // RUNTIME_REPORT_STAGE_REPORT_H_
