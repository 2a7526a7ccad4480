#include "runtime/train/stop_signals.h"

#include <algorithm>
#include <array>
#include <csignal>

#include "absl/strings/str_cat.h"

namespace lockstep::runtime {
namespace {

struct Signal {
  int number;
  const char* name;
};

constexpr std::array<Signal, 10> kSignals = {{{SIGINT, "Ctrl-C"},
                                              {SIGTERM, "SIGTERM"},
                                              {SIGHUP, "SIGHUP"},
                                              {SIGQUIT, "SIGQUIT"},
                                              {SIGUSR1, "SIGUSR1"},
                                              {SIGUSR2, "SIGUSR2"},
                                              {SIGXCPU, "SIGXCPU"},
                                              {SIGALRM, "SIGALRM"},
                                              {SIGVTALRM, "SIGVTALRM"},
                                              {SIGPWR, "SIGPWR"}}};

// A handler has no other way to reach anything.
std::atomic<int> received_signal = 0;
std::atomic<bool> any_received = false;

extern "C" void NoteSignal(int number) {
  received_signal = number;
  any_received = true;
}

}  // namespace

StopSignals::StopSignals() {
  any_received = false;
  for (const Signal& signal : kSignals) {
    struct sigaction action{};
    sigaction(signal.number, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    action.sa_handler = NoteSignal;
    action.sa_flags = SA_RESTART;
    sigaction(signal.number, &action, nullptr);
    handled_.push_back(signal.number);
  }
}

StopSignals::~StopSignals() {
  for (const int number : handled_) std::signal(number, SIG_DFL);
}

absl::Status StopSignals::Check() const {
  if (!any_received) return absl::OkStatus();
  const Signal& signal = *std::ranges::find(kSignals, received_signal.load(), &Signal::number);
  return absl::CancelledError(absl::StrCat("stopped by ", signal.name));
}

const std::atomic<bool>& StopSignals::arrived() const { return any_received; }

}  // namespace lockstep::runtime
