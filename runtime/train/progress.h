// Shows how a run is going: one line that updates on a terminal, and otherwise plain lines for the
// first step, the last, and at most one a second between them.

#ifndef RUNTIME_TRAIN_PROGRESS_H_
#define RUNTIME_TRAIN_PROGRESS_H_

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>

namespace lockstep::runtime {

bool StandardErrorIsTerminal();

// Such as "4.2 s", "3 min 20 s" or "5 h 12 min".
std::string FormatDuration(double seconds);

class Progress {
 public:
  // `steps` are to come, after the `earlier` ones of a run that is resumed.
  Progress(std::ostream& out, bool terminal, int64_t steps, int64_t earlier = 0)
      : out_(out), terminal_(terminal), steps_(steps), earlier_(earlier) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Reports one more step.
  void Update(int64_t rows, double seconds, std::optional<double> loss);

  // Shows a line that stays.
  void Remark(std::string_view line) {
    out_ << (terminal_ ? "\r\x1b[K" : "") << line << '\n' << std::flush;
  }

 private:
  std::ostream& out_;
  const bool terminal_;
  const int64_t steps_;
  const int64_t earlier_;
  int64_t step_ = 0;
  double since_shown_ = 0;

  // The first step warms up, so these leave it out once there are others.
  int64_t timed_rows_ = 0;
  double timed_seconds_ = 0;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_PROGRESS_H_
