#include "runtime/base/threads.h"

#include <chrono>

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

uint32_t AwaitChange(const std::atomic<uint32_t>& word, uint32_t old, bool spin) {
  if (spin) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (word.load() == old && std::chrono::steady_clock::now() < deadline) Pause();
  }
  word.wait(old);
  return word.load();
}

}  // namespace lockstep::runtime
