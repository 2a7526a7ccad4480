// Says when it is time for a checkpoint. In a job, the first process's clock counts, and the others
// ask it about once a second. Every process makes the same calls.

#ifndef RUNTIME_TRAIN_SAVE_CLOCK_H_
#define RUNTIME_TRAIN_SAVE_CLOCK_H_

#include <chrono>
#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "runtime/distributed/job/job.h"

namespace lockstep::runtime {

class SaveClock {
 public:
  using Clock = std::chrono::steady_clock;

  // With no `seconds`, the interval is a minute, or as much longer as keeps saving to 1% of the
  // time. With 0 it is never time.
  SaveClock(Job& job, std::optional<int64_t> seconds);

  // Call it once after each step.
  absl::StatusOr<bool> IsDue();

  // After a save for any reason, which `began` then.
  void Restart(Clock::time_point began);

 private:
  Job& job_;
  const std::optional<int64_t> seconds_;
  Seconds interval_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point asked_ = started_;
  int64_t stride_ = 1;  // steps from one question to the next
  int64_t steps_left_ = 1;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_SAVE_CLOCK_H_
