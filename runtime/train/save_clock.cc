#include "runtime/train/save_clock.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

constexpr Seconds kShortestDefault{60};
constexpr double kTrainingPerSaving = 100;
constexpr Seconds kBetweenQuestions{1};
constexpr int64_t kLongestStride = 128;

}  // namespace

SaveClock::SaveClock(Job& job, std::optional<int64_t> seconds)
    : job_(job), seconds_(seconds), interval_(seconds ? Seconds(*seconds) : kShortestDefault) {}

absl::StatusOr<bool> SaveClock::IsDue() {
  if (seconds_ == 0 || --steps_left_ > 0) return false;
  const Clock::time_point now = Clock::now();
  const bool due = now - started_ >= interval_;
  if (job_.processes() == 1) return due;

  const bool quick = now - std::exchange(asked_, now) < kBetweenQuestions;
  const std::array<int64_t, 2> own = {
      due ? 1 : 0, std::clamp<int64_t>(quick ? 2 * stride_ : stride_ / 2, 1, kLongestStride)};
  job_.set_interruptible(true);
  LOCKSTEP_ASSIGN_OR_RETURN(const auto all, job_.ShareWords(own));
  steps_left_ = stride_ = all[0][1];
  return all[0][0] != 0;
}

void SaveClock::Restart(Clock::time_point began) {
  started_ = Clock::now();
  if (!seconds_)
    interval_ = std::max(kShortestDefault, kTrainingPerSaving * Seconds(started_ - began));
}

}  // namespace lockstep::runtime
