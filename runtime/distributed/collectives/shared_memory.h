// Collectives among the threads of one process, whose devices all use the host's memory.
//
// Each collective is the same: every rank posts its arguments, all meet at a barrier, each does its
// share by reading and writing the others' buffers directly, and all meet again. A rank aborts only
// between collectives, so once the first barrier opens, every buffer outlives the second.
//
// In a job of several processes, rank 0 instead hands everything posted to the bridge.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_SHARED_MEMORY_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_SHARED_MEMORY_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/distributed/collectives/communicator.h"
#include "runtime/distributed/collectives/process_bridge.h"

namespace lockstep::runtime {

class SharedMemoryGroup final : public CommunicatorGroup {
 public:
  // `spin` says that each rank has a core to itself.
  SharedMemoryGroup(int ranks, bool spin, std::unique_ptr<ProcessBridge> bridge = nullptr);
  ~SharedMemoryGroup() override;

  Communicator& communicator(int rank) override;
  void Reset() override;

 private:
  class Member;

  absl::Status Barrier();
  void Abort();

  const bool spin_;
  const std::unique_ptr<ProcessBridge> bridge_;  // null in a lone process
  absl::Status bridged_;                         // how the last collective went there
  std::vector<std::unique_ptr<Member>> members_;
  std::atomic<uint32_t> arrived_ = 0;
  std::atomic<uint32_t> phase_ = 0;  // twice the barriers passed, plus 1 after an abort
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_SHARED_MEMORY_H_
