// Where one rank's time goes, command by command.

#ifndef RUNTIME_EXECUTOR_PROFILE_H_
#define RUNTIME_EXECUTOR_PROFILE_H_

#include <chrono>
#include <cstdint>
#include <deque>
#include <vector>

namespace lockstep::runtime {

struct Profile {
  using Clock = std::chrono::steady_clock;
  static constexpr size_t kStepsTraced = 5;

  struct Cost {
    Cost& operator+=(const Cost& more) {
      calls += more.calls;
      seconds += more.seconds;
      operations += more.operations;
      bytes += more.bytes;
      return *this;
    }

    int64_t calls = 0;
    double seconds = 0;
    double operations = 0;  // of a library call, by the textbook method
    double bytes = 0;       // of the buffers that any other command uses
  };

  struct Event {
    uint32_t command;
    Clock::time_point start;
    Cost cost;
  };

  // The first step pays for preparing, so it counts only if it stays the only one.
  void BeginStep(size_t commands) {
    if (steps++ < 2) totals.assign(commands, {});
    if (recent.size() == kStepsTraced) recent.pop_front();
    recent.emplace_back();
  }

  void Add(const Event& event) {
    totals[event.command] += event.cost;
    recent.back().push_back(event);
  }

  [[nodiscard]] int64_t steps_counted() const { return steps > 1 ? steps - 1 : steps; }

  int64_t steps = 0;
  std::vector<Cost> totals;               // by command
  std::deque<std::vector<Event>> recent;  // by step
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_EXECUTOR_PROFILE_H_
