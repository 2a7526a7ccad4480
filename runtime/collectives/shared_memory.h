// Collectives among the threads of one process, whose devices all use the host's memory.
//
// Each collective is the same: every rank posts its arguments, all meet at a barrier, each does its
// share by reading and writing the others' buffers directly, and all meet again. A rank aborts only
// between collectives, so once the first barrier opens, every buffer outlives the second.
//
// In a job of several processes, rank 0 instead hands everything posted to the bridge.

#ifndef RUNTIME_COLLECTIVES_SHARED_MEMORY_H_
#define RUNTIME_COLLECTIVES_SHARED_MEMORY_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/collectives/communicator.h"

namespace lockstep::runtime {

class ProcessBridge;

class SharedMemoryGroup {
 public:
  // `spin` says that each rank has a core to itself.
  SharedMemoryGroup(int ranks, bool spin, ProcessBridge* bridge = nullptr);
  ~SharedMemoryGroup();

  Communicator& communicator(int rank);

  // Makes the group usable again after an abort. No rank may be in a collective.
  void Reset();

 private:
  class Member;

  absl::Status Barrier();
  void Abort();

  const bool spin_;
  ProcessBridge* const bridge_;
  absl::Status bridged_;  // how the last collective went there
  std::vector<std::unique_ptr<Member>> members_;
  std::atomic<uint32_t> arrived_ = 0;
  std::atomic<uint32_t> phase_ = 0;  // twice the barriers passed, plus 1 after an abort
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_COLLECTIVES_SHARED_MEMORY_H_
