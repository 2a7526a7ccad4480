// While one of these lives, Ctrl-C, SIGTERM and SIGUSR1 only ask the run to stop after its current
// step. SIGUSR1 is there because a launcher passes it on without then killing the job. A signal
// that was being ignored, as in a background job, stays ignored.

#ifndef TOOLS_CLI_STOP_SIGNALS_H_
#define TOOLS_CLI_STOP_SIGNALS_H_

#include <csignal>

#include "absl/status/status.h"

namespace lockstep::cli {

class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  // An error that names the signal, once one has arrived.
  [[nodiscard]] absl::Status Check() const;

 private:
  struct sigaction old_interrupt_{};
  struct sigaction old_terminate_{};
  struct sigaction old_user_{};
  struct sigaction old_pipe_{};
};

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_STOP_SIGNALS_H_
