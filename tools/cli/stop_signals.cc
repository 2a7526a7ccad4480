#include "tools/cli/stop_signals.h"

#include <atomic>

namespace lockstep::cli {
namespace {

std::atomic<int> received_signal = 0;

extern "C" void NoteSignal(int number) { received_signal = number; }

void Handle(int number, void (*handler)(int), struct sigaction& old) {
  sigaction(number, nullptr, &old);
  if (old.sa_handler == SIG_IGN) return;
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, nullptr);
}

}  // namespace

StopSignals::StopSignals() {
  received_signal = 0;
  Handle(SIGINT, NoteSignal, old_interrupt_);
  Handle(SIGTERM, NoteSignal, old_terminate_);
  Handle(SIGUSR1, NoteSignal, old_user_);
  // Ctrl-C also ends a `| tee` that reads the progress, which must not cost the weights.
  Handle(SIGPIPE, SIG_IGN, old_pipe_);
}

StopSignals::~StopSignals() {
  sigaction(SIGINT, &old_interrupt_, nullptr);
  sigaction(SIGTERM, &old_terminate_, nullptr);
  sigaction(SIGUSR1, &old_user_, nullptr);
  sigaction(SIGPIPE, &old_pipe_, nullptr);
}

absl::Status StopSignals::Check() const {
  const int number = received_signal;
  if (number == 0) return absl::OkStatus();
  return absl::CancelledError(number == SIGINT    ? "stopped by Ctrl-C"
                              : number == SIGTERM ? "stopped by SIGTERM"
                                                  : "stopped by SIGUSR1");
}

}  // namespace lockstep::cli
