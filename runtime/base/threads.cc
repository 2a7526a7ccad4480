#include "runtime/base/threads.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace lockstep::runtime {
namespace {

// A few times what it costs to sleep and be woken.
constexpr std::chrono::microseconds kSpinTime{200};

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

int AvailableCores() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

uint32_t AwaitChange(const std::atomic<uint32_t>& word, uint32_t old, bool spin) {
  if (spin) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (word.load() == old && std::chrono::steady_clock::now() < deadline) Pause();
  }
  word.wait(old);
  return word.load();
}

}  // namespace lockstep::runtime
