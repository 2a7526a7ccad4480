#include "runtime/distributed/collectives/thread_lane.h"

#include <algorithm>

#include "runtime/distributed/collectives/collective.h"
#include "runtime/distributed/job/transport.h"

namespace lockstep::runtime {

absl::Status ThreadLane::Send(std::span<const std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  if (aborted_) return AnotherRankFailed();
  unread_.push_back(bytes);
  ++unfinished_;
  changed_.notify_all();
  return absl::OkStatus();
}

absl::Status ThreadLane::FinishSend() {
  std::unique_lock lock(mutex_);
  if (unfinished_ == 0) return absl::InternalError("there is no send to finish");
  const auto oldest_was_read = [&] { return unfinished_ > std::ssize(unread_); };
  changed_.wait(lock, [&] { return oldest_was_read() || (aborted_ && !copying_); });
  if (!oldest_was_read()) return AnotherRankFailed();
  --unfinished_;
  return absl::OkStatus();
}

absl::Status ThreadLane::Receive(std::span<std::byte> bytes) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return aborted_ || !unread_.empty(); });
  if (aborted_) return AnotherRankFailed();
  const std::span<const std::byte> sent = unread_.front();
  if (sent.size() != bytes.size()) return SizesDiffer();
  copying_ = true;
  lock.unlock();
  std::ranges::copy(sent, bytes.begin());
  lock.lock();
  copying_ = false;
  unread_.pop_front();
  changed_.notify_all();
  return absl::OkStatus();
}

void ThreadLane::Abort() {
  std::unique_lock lock(mutex_);
  aborted_ = true;
  changed_.notify_all();
  changed_.wait(lock, [&] { return !copying_; });
}

}  // namespace lockstep::runtime
