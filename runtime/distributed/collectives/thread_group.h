// Collectives among ranks that are all threads of this process. Every rank posts its arguments, and
// then does its share by reading and writing the others' buffers directly.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_THREAD_GROUP_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_THREAD_GROUP_H_

#include <vector>

#include "runtime/distributed/collectives/collective.h"
#include "runtime/distributed/collectives/meeting.h"

namespace lockstep::runtime {

class ThreadGroup {
 public:
  ThreadGroup(int ranks, bool spin) : meeting_(ranks, spin), posted_(ranks) {}

  // Returns when the collective has finished on every rank.
  absl::Status Run(int rank, const Collective& collective);

  void Abort() { meeting_.Abort(); }
  void Reset() { meeting_.Reset(); }

 private:
  Meeting meeting_;
  std::vector<const Collective*> posted_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_THREAD_GROUP_H_
