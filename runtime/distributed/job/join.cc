#include "runtime/distributed/job/join.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "runtime/base/messages.h"
#include "runtime/distributed/job/mpi_transport.h"

namespace lockstep::runtime {
namespace {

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
  if (absl::Status refusal = CheckLauncher(); !refusal.ok()) return refusal;
  const std::optional<Launch> launch = FindLaunch();
  if (!launch) return std::make_unique<Job>();
  auto transport = [&] {
    const std::jthread watchdog = Watchdog(timeout, "joined the job");
    return StartMpi(*launch);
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

void LetFirstProcessSpeak() {
  if (FindLaunch().value_or(Launch{}).process == 0) return;
  std::this_thread::sleep_for(std::chrono::seconds(3));
}

}  // namespace lockstep::runtime
