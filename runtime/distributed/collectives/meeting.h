// Lets some threads work on each other's memory: all meet at a barrier, each does its work, and all
// meet again.
//
// An abort, which any thread may call at any time, ends only the first wait. Either all the threads
// pass that or none does, and those that pass stay until all have done their work. So a thread's
// memory is never used after it has left.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_MEETING_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_MEETING_H_

#include <atomic>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace lockstep::runtime {

class Meeting {
 public:
  // `spin` says that each thread has a core to itself.
  Meeting(int threads, bool spin) : threads_(threads), spin_(spin) {}

  absl::Status Attend(absl::FunctionRef<absl::Status()> work);

  void Abort();
  // With no thread attending.
  void Reset() { entrance_ = 0; }

 private:
  // False if it was aborted first.
  bool Pass(std::atomic<uint32_t>& barrier) const;

  const uint32_t threads_;
  const bool spin_;
  std::atomic<uint32_t> entrance_ = 0;
  std::atomic<uint32_t> exit_ = 0;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_MEETING_H_
