// A lane between two threads of this process. The receiver copies straight from the sender's
// memory.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_THREAD_LANE_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_THREAD_LANE_H_

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <span>

#include "absl/status/status.h"

namespace lockstep::runtime {

class ThreadLane {
 public:
  absl::Status Send(std::span<const std::byte> bytes);
  absl::Status FinishSend();
  absl::Status Receive(std::span<std::byte> bytes);

  // Returns once the receiver has let go of the sender's memory.
  void Abort();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::span<const std::byte>> unread_;  // the first stays while it is being copied
  int64_t unfinished_ = 0;
  bool copying_ = false;
  bool aborted_ = false;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_THREAD_LANE_H_
