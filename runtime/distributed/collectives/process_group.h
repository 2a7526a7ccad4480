// Collectives among ranks of several processes, which run while the ranks compute.
//
// Each rank of this process queues its arguments and goes on. Once all of them have, a thread of
// the group's own takes the collective across the bridge. A rank that comes to wait for a
// collective which has not begun does that itself, and saves waking the thread.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_PROCESS_GROUP_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_PROCESS_GROUP_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/distributed/collectives/collective.h"
#include "runtime/distributed/collectives/process_bridge.h"

namespace lockstep::runtime {

class ProcessGroup {
 public:
  // `ranks` says how many of the group's each process of the channel has.
  ProcessGroup(Channel& channel, const std::vector<int>& ranks);

  // `rank` is its place in the whole group. Returns the collective's number, for Await.
  absl::StatusOr<int64_t> Start(int rank, Collective collective);
  absl::Status Await(int64_t number);

  // Returns once no rank's buffers are in use. The job must have given up, which ends its waits.
  void Abort();

 private:
  // These need the lock.
  [[nodiscard]] bool CanRun() const;
  void RunNext(std::unique_lock<std::mutex>& lock);

  ProcessBridge bridge_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<std::deque<Collective>> unfinished_;  // by rank of this process
  std::vector<const Collective*> posted_;           // the first of each, while it runs
  int64_t finished_ = 0;
  bool running_ = false;
  bool aborted_ = false;
  absl::Status failure_;
  std::jthread thread_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_PROCESS_GROUP_H_
