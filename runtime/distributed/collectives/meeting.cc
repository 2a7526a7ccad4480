#include "runtime/distributed/collectives/meeting.h"

#include "runtime/base/status.h"
#include "runtime/base/threads.h"
#include "runtime/distributed/collectives/collective.h"

namespace lockstep::runtime {
namespace {

// A barrier is one word, so that it cannot both open and be aborted. Above these two bits, it
// counts the threads that wait.
constexpr uint32_t kAborted = 1;
constexpr uint32_t kPhase = 2;  // flips each time that it opens
constexpr uint32_t kOneThread = 4;

}  // namespace

absl::Status Meeting::Attend(absl::FunctionRef<absl::Status()> work) {
  if (!Pass(entrance_)) return AnotherRankFailed();
  absl::Status status = CatchExceptions(work);
  Pass(exit_);
  return status;
}

void Meeting::Abort() {
  entrance_ |= kAborted;
  entrance_.notify_all();
}

bool Meeting::Pass(std::atomic<uint32_t>& barrier) const {
  uint32_t before = barrier.load();
  uint32_t now = 0;
  do {
    if ((before & kAborted) != 0) return false;
    now = before / kOneThread + 1 == threads_ ? ~before & kPhase : before + kOneThread;
  } while (!barrier.compare_exchange_weak(before, now));
  if (now < kOneThread) barrier.notify_all();

  // A barrier that opened counts as passed, even if it has been aborted since.
  for (; (now & kPhase) == (before & kPhase); now = AwaitChange(barrier, now, spin_)) {
    if ((now & kAborted) != 0) return false;
  }
  return true;
}

}  // namespace lockstep::runtime
