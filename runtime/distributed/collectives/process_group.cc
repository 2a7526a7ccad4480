#include "runtime/distributed/collectives/process_group.h"

#include <algorithm>

#include "runtime/base/status.h"

namespace lockstep::runtime {

ProcessGroup::ProcessGroup(Channel& channel, const std::vector<int>& ranks)
    : bridge_(channel, ranks),
      unfinished_(bridge_.own_ranks()),
      posted_(bridge_.own_ranks()),
      thread_([this](const std::stop_token& stop) {
        std::unique_lock lock(mutex_);
        while (changed_.wait(lock, stop, [&] { return CanRun(); })) RunNext(lock);
      }) {}

absl::StatusOr<int64_t> ProcessGroup::Start(int rank, Collective collective) {
  const std::scoped_lock lock(mutex_);
  LOCKSTEP_RETURN_IF_ERROR(failure_);
  std::deque<Collective>& queue = unfinished_[rank - bridge_.first_rank()];
  queue.push_back(std::move(collective));
  if (CanRun()) changed_.notify_all();
  return finished_ + std::ssize(queue) - 1;
}

absl::Status ProcessGroup::Await(int64_t number) {
  std::unique_lock lock(mutex_);
  while (finished_ <= number) {
    LOCKSTEP_RETURN_IF_ERROR(failure_);
    if (CanRun()) {
      RunNext(lock);
    } else {
      changed_.wait(lock);
    }
  }
  return absl::OkStatus();
}

void ProcessGroup::Abort() {
  std::unique_lock lock(mutex_);
  aborted_ = true;
  changed_.wait(lock, [&] { return !running_; });
  failure_.Update(AnotherRankFailed());
  changed_.notify_all();
}

bool ProcessGroup::CanRun() const {
  return !running_ && !aborted_ && failure_.ok() &&
         std::ranges::none_of(unfinished_, [](const auto& queue) { return queue.empty(); });
}

void ProcessGroup::RunNext(std::unique_lock<std::mutex>& lock) {
  for (size_t rank = 0; rank < posted_.size(); ++rank) posted_[rank] = &unfinished_[rank].front();
  running_ = true;
  lock.unlock();
  absl::Status status = CatchExceptions([&] { return bridge_.Run(posted_); });
  lock.lock();
  failure_ = std::move(status);
  running_ = false;
  if (failure_.ok()) {
    for (std::deque<Collective>& queue : unfinished_) queue.pop_front();
    ++finished_;
  }
  changed_.notify_all();
}

}  // namespace lockstep::runtime
