// Carries a group's collectives between processes. One thread of each process calls it, with the
// arguments of all that process's ranks in the group. Those are numbered process by process.
//
// An allreduce lays its buffers end to end and takes them a window at a time. Each process is sent
// one slice of the window from every rank, combines those in rank order, and sends the result to
// all. So a rank sends about twice its bytes, however many processes there are. Nothing is
// combined before it is sent, so the bits are those of the same ranks as threads of one process.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_PROCESS_BRIDGE_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_PROCESS_BRIDGE_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "runtime/distributed/collectives/collective.h"
#include "runtime/distributed/job/channel.h"

namespace lockstep::runtime {

class ProcessBridge {
 public:
  // `ranks` says how many each process of the channel has.
  ProcessBridge(Channel& channel, const std::vector<int>& ranks);

  // Of this process.
  [[nodiscard]] int first_rank() const { return firsts_[channel_.place()]; }
  [[nodiscard]] int own_ranks() const { return static_cast<int>(ranks_[channel_.place()]); }

  absl::Status Run(Posted<Collective> collectives);

 private:
  absl::Status Carry(Posted<ReducedBuffers> buffers);
  absl::Status Carry(Posted<GatheredBuffer> buffers);
  absl::Status Carry(Posted<ScatteredBuffer> buffers);
  absl::Status Carry(Posted<HaloBuffer> buffers);
  absl::Status Carry(Posted<AllToAllBuffer> buffers);

  // The bytes of a row that each process's ranks have together. All rows have `bytes`.
  template <typename Buffer>
  absl::StatusOr<std::vector<int64_t>> Pieces(Posted<Buffer> buffers, int64_t bytes);
  [[nodiscard]] std::vector<int64_t> SumByProcess(const std::vector<int64_t>& by_rank) const;

  // Calls visit(sender, receiver, block) for the ranks of process `from` and those of process `to`.
  template <typename Buffer, typename Visit>
  void ForEachBlock(const Buffer& buffer, int from, int to, const Visit& visit) const;
  // Packs the blocks for each process in turn, calls `exchange`, and unpacks those that came.
  template <typename Buffer, typename Exchange>
  absl::Status MoveBlocks(Posted<Buffer> buffers, const Exchange& exchange);

  Channel& channel_;
  std::vector<int64_t> ranks_;
  std::vector<int> firsts_{0};  // each process's first rank, and then how many there are
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_PROCESS_BRIDGE_H_
