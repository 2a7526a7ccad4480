#include "python/native/interrupt.h"
#include <csignal>

namespace lockstep::python {
namespace {

// A handler has no other way to reach anything.
std::atomic<bool> interrupted = false;
struct sigaction earlier;

extern "C" void NoteInterrupt(int number, siginfo_t* information, void* context) {
  interrupted = true;
  if ((earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(number, information, context);
  } else if (earlier.sa_handler != SIG_IGN && earlier.sa_handler != SIG_DFL) {
    earlier.sa_handler(number);
  }
}

}  // namespace

InterruptWatch::InterruptWatch() {
  interrupted = false;
  sigaction(SIGINT, nullptr, &earlier);
  struct sigaction action{};
  action.sa_sigaction = NoteInterrupt;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
  sigaction(SIGINT, &action, nullptr);
}

InterruptWatch::~InterruptWatch() { sigaction(SIGINT, &earlier, nullptr); }

const std::atomic<bool>& InterruptWatch::flag() { return interrupted; }

}  // namespace lockstep::python
