// Paces a polling loop, and measures it.

#ifndef RUNTIME_DISTRIBUTED_JOB_WAIT_H_
#define RUNTIME_DISTRIBUTED_JOB_WAIT_H_

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

namespace lockstep::runtime {

using Seconds = std::chrono::duration<double>;

class Wait {
 public:
  [[nodiscard]] Seconds elapsed() const { return elapsed_; }

  // A long gap means that this process was itself suspended, perhaps with the whole job, and is not
  // held against the others.
  void Pause() {
    using namespace std::chrono_literals;
    if (elapsed_ < 5ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(50us);
    }
    const auto now = std::chrono::steady_clock::now();
    elapsed_ += std::min<Seconds>(now - std::exchange(last_, now), 250ms);
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  Seconds elapsed_{};
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_WAIT_H_
