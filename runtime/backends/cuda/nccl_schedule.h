// A collective as NCCL's calls, and the copies around them.
//
// NCCL moves only bytes that lie together. Pieces with several rows are therefore packed in a
// scratch buffer, as many rows in each round as it holds. Every rank of a group arrives at the same
// number of rounds.

#ifndef RUNTIME_BACKENDS_CUDA_NCCL_SCHEDULE_H_
#define RUNTIME_BACKENDS_CUDA_NCCL_SCHEDULE_H_

#include <span>
#include <vector>

#include "runtime/backends/cuda/nccl_link.h"
#include "runtime/distributed/collectives/blocks.h"

namespace lockstep::runtime::cuda {

inline constexpr int64_t kNcclScratchBytes = int64_t{16} << 20;

// With no `from`, it fills one row with zeros.
struct BlockCopy {
  Block block;
  const std::byte* from;
  std::byte* to;
};

// The GPU's context must be current.
absl::Status EnqueueCopies(const Gpu& gpu, std::span<const BlockCopy> copies, CUstream stream);

struct NcclRound {
  std::vector<BlockCopy> before;
  std::vector<NcclLink::Call> calls;  // one group
  std::vector<BlockCopy> after;
};
using NcclSchedule = std::vector<NcclRound>;

// What a halo does with the rank's own rows, which is all of it in a group of one.
std::vector<BlockCopy> OwnCopies(const HaloBuffer& halo, RankPlace place);

// NCCL's maximum and minimum may drop a NaN, so such floats travel as integers of the same order.
// The caller recodes them.
bool TravelsAsIntegers(const ReducedBuffer& buffer);

// For a group of two or more. `pieces` are those of all its ranks.
class NcclScheduler {
 public:
  // `scratch` is needed only where there are several rows.
  NcclScheduler(const Nccl& nccl, RankPlace place, std::byte* scratch)
      : nccl_(nccl), place_(place), scratch_(scratch) {}

  [[nodiscard]] absl::StatusOr<NcclSchedule> AllReduce(
      std::span<const ReducedBuffer> buffers) const;
  [[nodiscard]] NcclSchedule AllGather(const GatheredBuffer& buffer,
                                       std::span<const int64_t> pieces) const;
  [[nodiscard]] absl::StatusOr<NcclSchedule> ReduceScatter(const ScatteredBuffer& buffer,
                                                           std::span<const int64_t> pieces) const;
  [[nodiscard]] NcclSchedule Halo(const HaloBuffer& halo) const;
  [[nodiscard]] NcclSchedule AllToAll(const AllToAllBuffer& buffer) const;

 private:
  template <typename Buffer>
  NcclSchedule MoveBlocks(const Buffer& buffer, std::vector<BlockCopy> own) const;

  const Nccl& nccl_;
  const RankPlace place_;
  std::byte* const scratch_;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_NCCL_SCHEDULE_H_
