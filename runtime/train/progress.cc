#include "runtime/train/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/base/text.h"

namespace lockstep::runtime {

bool StandardErrorIsTerminal() {
  const char* kind = std::getenv("TERM");
  return isatty(STDERR_FILENO) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

std::string FormatDuration(double seconds) {
  if (seconds < 60) return absl::StrFormat("%.*f s", seconds < 1 ? 2 : 1, seconds);
  const double minutes = std::floor(seconds / 60);
  if (minutes < 60)
    return absl::StrFormat("%.0f min %.0f s", minutes, std::floor(seconds) - 60 * minutes);
  return absl::StrFormat("%.0f h %.0f min", std::floor(minutes / 60), std::fmod(minutes, 60));
}

Progress::~Progress() {
  if (terminal_ && step_ > 0) out_ << '\n';
}

void Progress::Update(int64_t rows, double seconds, std::optional<double> loss) {
  if (++step_ == 2) {
    timed_rows_ = 0;
    timed_seconds_ = 0;
  }
  timed_rows_ += rows;
  timed_seconds_ += seconds;
  since_shown_ += seconds;
  if (step_ != 1 && step_ != steps_ && since_shown_ < (terminal_ ? 0.1 : 1.0)) return;
  since_shown_ = 0;

  std::string line = absl::StrCat("step ", earlier_ + step_, "/", earlier_ + steps_);
  if (loss) absl::StrAppendFormat(&line, "  loss %.5g", *loss);
  const double rate = static_cast<double>(timed_rows_) / std::max(timed_seconds_, 1e-9);
  absl::StrAppend(&line, "  ",
                  rate < 100 ? absl::StrFormat("%.3g", rate) : FormatCount(std::llround(rate)),
                  " rows/s");
  if (step_ < steps_) {
    const double a_step = timed_seconds_ / static_cast<double>(std::max<int64_t>(1, step_ - 1));
    absl::StrAppend(&line, "  ", FormatDuration(a_step * static_cast<double>(steps_ - step_)),
                    " left");
  }
  out_ << (terminal_ ? absl::StrCat("\r", line, "\x1b[K") : line + "\n") << std::flush;
}

}  // namespace lockstep::runtime
