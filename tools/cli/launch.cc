#include "tools/cli/launch.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "runtime/job/mpi_transport.h"
#include "tools/cli/errors.h"

namespace lockstep::cli {
namespace {

using runtime::Job;
using runtime::Seconds;

// A longer wait would overflow the clock.
constexpr Seconds kLongestWait = std::chrono::years(10);

// Ends the process unless it is destroyed in time.
std::jthread Watchdog(Seconds timeout, std::string_view event) {
  return std::jthread([=](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, stop, std::min(timeout, kLongestWait),
                                           [] { return false; });
    if (stop.stop_requested()) return;
    LetFirstProcessSpeak();
    if (stop.stop_requested()) return;
    PrintError(absl::StrCat("not every process ", event, " within ", timeout.count(),
                            " s; if that is no sign of trouble, raise --timeout"));
    std::_Exit(EXIT_FAILURE);
  });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Job>> JoinJob(Seconds timeout) {
  if (absl::Status refusal = runtime::CheckLauncher(); !refusal.ok()) return refusal;
  const std::optional<runtime::Launch> launch = runtime::FindLaunch();
  if (!launch) return std::make_unique<Job>();
  auto transport = [&] {
    const std::jthread watchdog = Watchdog(timeout, "joined the job");
    return runtime::StartMpi(*launch);
  }();
  if (transport.ok()) return std::make_unique<Job>(*std::move(transport), timeout);
  LetFirstProcessSpeak();
  return transport.status();
}

absl::Status CloseJob(Job& job, Seconds timeout) {
  if (job.processes() == 1) return job.Close();
  const std::jthread watchdog = Watchdog(timeout, "ended");
  return job.Close();
}

}  // namespace lockstep::cli
