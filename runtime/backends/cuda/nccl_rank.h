// One GPU's Communicator. It has a link for its group along each axis, and a lane for each way to
// or from another stage. All its collectives share one stream, so they run in the plan's order,
// which is what NCCL asks of communicators that share a GPU.
//
// Loading a kernel may wait for its GPU while it keeps the process's other threads out of the
// driver. If that GPU is in a collective which one of them has yet to launch, none of them ever
// goes on. So the ranks of a group meet on the host before and after they launch, and hold the
// LaunchGate in between. Those of one process are enough if each process lies wholly in the group.
// Otherwise two groups could hold each other up by way of two processes, so all of the group's
// ranks meet.

#ifndef RUNTIME_BACKENDS_CUDA_NCCL_RANK_H_
#define RUNTIME_BACKENDS_CUDA_NCCL_RANK_H_

#include <deque>
#include <map>
#include <set>

#include "runtime/backends/cuda/nccl_lane.h"
#include "runtime/backends/cuda/nccl_schedule.h"

namespace lockstep::runtime::cuda {

class NcclRank final : public Communicator {
 public:
  NcclRank(NcclProcess& process, CudaDevice& device, Communicator& host, MeshPlace place);
  ~NcclRank() override;

  absl::Status Prepare(std::span<const Lane> lanes) override;
  absl::Status AllReduce(plan::MeshAxis axis, std::span<const ReducedBuffer> buffers) override;
  absl::Status AllGather(plan::MeshAxis axis, const GatheredBuffer& buffer) override;
  absl::Status ReduceScatter(plan::MeshAxis axis, const ScatteredBuffer& buffer) override;
  absl::Status Halo(plan::MeshAxis axis, const HaloBuffer& buffer) override;
  absl::Status AllToAll(plan::MeshAxis axis, const AllToAllBuffer& buffer) override;
  [[nodiscard]] bool overlaps() const override { return true; }
  absl::Status Await(int64_t later) override;
  absl::Status Send(Lane lane, std::span<const std::byte> bytes) override;
  absl::Status FinishSend(Lane lane) override;
  absl::Status Receive(Lane lane, std::span<std::byte> bytes) override;
  absl::Status Agree(const absl::Status& own) override;
  void Abort() override;

  // After a failure. Waits until the GPU is idle, and forgets every link.
  void Reset();

 private:
  struct Group {
    NcclLink* link;
    bool meets_across_processes;
  };
  struct Unawaited {
    int64_t call;
    CUevent event;
  };

  absl::Status ConnectAll(std::span<const Lane> lanes);
  // Connects it, unless Prepare or an earlier collective has.
  absl::StatusOr<Group> GroupOf(plan::MeshAxis axis);
  absl::StatusOr<NcclLane*> Find(Lane lane, int stage);
  absl::StatusOr<std::byte*> Scratch();
  absl::StatusOr<NcclScheduler> Scheduler(plan::MeshAxis axis, bool packs);

  template <typename T>
  absl::StatusOr<std::vector<T>> Share(plan::MeshAxis axis, const T& own);
  template <typename Buffer>
  absl::StatusOr<std::vector<int64_t>> Pieces(plan::MeshAxis axis, const Buffer& buffer,
                                              int64_t bytes);

  // `sent` and `changed` are recoded before and after, if they travel as integers.
  absl::Status Run(plan::MeshAxis axis, const NcclSchedule& rounds,
                   std::span<const ReducedBuffer> sent = {},
                   std::span<const ReducedBuffer> changed = {});
  absl::Status CopyAlone(plan::MeshAxis axis, const std::byte* from, std::byte* to, int64_t bytes);
  absl::Status Launch(plan::MeshAxis axis, const Group& group,
                      std::span<const NcclLink::Call> calls, CUstream stream);
  absl::Status Recode(std::span<const ReducedBuffer> buffers, bool encodes, CUstream stream);
  [[nodiscard]] bool IsAlone(plan::MeshAxis axis) const { return place_.mesh.Extent(axis) == 1; }

  NcclProcess& process_;
  CudaDevice& device_;
  Communicator& host_;
  const MeshPlace place_;
  Owned<std::byte*> scratch_;
  std::map<plan::MeshAxis, Group> groups_;
  bool prepared_ = false;
  std::set<Lane> prepared_lanes_;  // of every stage
  std::map<Lane, NcclLane> lanes_;
  int64_t calls_ = 0;
  std::deque<Unawaited> unawaited_;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_NCCL_RANK_H_
