// Python notices Ctrl-C only between its own instructions. This lets a step notice it too.

#ifndef PYTHON_NATIVE_INTERRUPT_H_
#define PYTHON_NATIVE_INTERRUPT_H_

#include <atomic>

namespace lockstep::python {

// While it lives, SIGINT sets the flag and then goes to the handler that was there. Only for the
// main thread, and only if there is such a handler.
class InterruptWatch {
 public:
  InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch();

  [[nodiscard]] static const std::atomic<bool>& flag();
};

}  // namespace lockstep::python

#endif  // PYTHON_NATIVE_INTERRUPT_H_
