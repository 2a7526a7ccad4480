// While one of these lives, Ctrl-C and SIGTERM only ask the run to stop after its current step.
// A signal that was being ignored, as in a background job, stays ignored.

#ifndef TOOLS_CLI_STOP_SIGNALS_H_
#define TOOLS_CLI_STOP_SIGNALS_H_

#include <csignal>

namespace lockstep::cli {

class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  // The name of the signal that has arrived, or null.
  [[nodiscard]] const char* received() const;

 private:
  struct sigaction old_interrupt_{};
  struct sigaction old_terminate_{};
  struct sigaction old_pipe_{};
};

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_STOP_SIGNALS_H_
