// Carries collectives between the processes of a job. One thread of each process calls it, with the
// arguments of all that process's ranks. Ranks are numbered process by process.
//
// An allreduce lays its buffers end to end and takes them a window at a time. Each process is sent
// one slice of the window from every rank, combines those in rank order, and sends the result to
// all. Nothing is combined before it is sent, so the bits are those of the same ranks as threads of
// one process. A small allreduce saves the second exchange: every process combines everything.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_PROCESS_BRIDGE_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_PROCESS_BRIDGE_H_

#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "runtime/distributed/collectives/communicator.h"
#include "runtime/distributed/job/job.h"

namespace lockstep::runtime {

class ProcessBridge {
 public:
  // `ranks` says how many each process has.
  ProcessBridge(Job& job, std::vector<int> ranks) : job_(job), ranks_(std::move(ranks)) {}

  absl::Status AllReduce(std::span<const std::span<const ReducedBuffer>> buffers);
  absl::Status AllGather(std::span<const GatheredBuffer> buffers);
  absl::Status ReduceScatter(std::span<const ScatteredBuffer> buffers);

  // Waits for every process to be ready to change its states.
  absl::Status Commit();

 private:
  Job& job_;
  const std::vector<int> ranks_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_PROCESS_BRIDGE_H_
