// While one of these lives, the signals that ask a process to end only ask the run to stop: Ctrl-C,
// SIGTERM, a closed terminal, a scheduler's warning and the like. A signal that was being ignored,
// as under nohup or in a background job, stays ignored.

#ifndef RUNTIME_TRAIN_STOP_SIGNALS_H_
#define RUNTIME_TRAIN_STOP_SIGNALS_H_

#include <atomic>
#include <vector>

#include "absl/status/status.h"

namespace lockstep::runtime {

class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  // An error that names the signal, once one has arrived.
  [[nodiscard]] absl::Status Check() const;
  [[nodiscard]] const std::atomic<bool>& arrived() const;

 private:
  std::vector<int> handled_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_STOP_SIGNALS_H_
