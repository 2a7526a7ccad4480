#include "runtime/backends/cuda/nccl_group.h"

#include <deque>

#include "runtime/backends/cuda/nccl_rank.h"

namespace lockstep::runtime::cuda {
namespace {

using plan::MeshAxis;

class Lone final : public CommunicatorGroup, Communicator {
 public:
  Lone(CudaDevice& device, Owned<CUevent> event) : device_(device), event_(std::move(event)) {}

  Communicator& communicator(int rank) override { return *this; }
  void Reset() override { device_.Synchronize().IgnoreError(); }

  absl::Status AllReduce(MeshAxis, std::span<const ReducedBuffer>) override {
    return absl::OkStatus();
  }
  absl::Status AllGather(MeshAxis, const GatheredBuffer& buffer) override {
    return device_.Copy(buffer.from, buffer.to.data(), buffer.outer * buffer.piece);
  }
  absl::Status ReduceScatter(MeshAxis, const ScatteredBuffer& buffer) override {
    return device_.Copy(buffer.from.data, buffer.to, buffer.outer * buffer.piece);
  }
  absl::Status AllToAll(MeshAxis, const AllToAllBuffer& buffer) override {
    return device_.Copy(buffer.from, buffer.to, buffer.rows * buffer.columns * buffer.unit);
  }

  // The device's own queue has no strided copies.
  absl::Status Halo(MeshAxis, const HaloBuffer& buffer) override {
    LOCKSTEP_ENTER(device_.gpu());
    LOCKSTEP_ASSIGN_OR_RETURN(CUstream stream, device_.StartCollective());
    LOCKSTEP_RETURN_IF_ERROR(EnqueueCopies(device_.gpu(), OwnCopies(buffer, {}), stream));
    LOCKSTEP_CUDA(device_.gpu().driver(), cuEventRecord, event_.get(), stream);
    return device_.WaitFor(event_.get());
  }

  absl::Status Send(Lane, std::span<const std::byte>) override { return NoOtherStage(); }
  absl::Status FinishSend(Lane) override { return NoOtherStage(); }
  absl::Status Receive(Lane, std::span<std::byte>) override { return NoOtherStage(); }
  absl::Status Agree(const absl::Status& own) override { return own; }
  void Abort() override {}

 private:
  static absl::Status NoOtherStage() { return absl::InternalError("there is no other stage"); }

  CudaDevice& device_;
  const Owned<CUevent> event_;
};

class Group final : public CommunicatorGroup {
 public:
  Group(const Nccl& nccl, std::span<CudaDevice* const> devices,
        std::unique_ptr<CommunicatorGroup> hosts, const CudaGroupOptions& options)
      : hosts_(std::move(hosts)),
        process_(nccl, static_cast<int>(devices.size()), *hosts_, options) {
    for (int rank = 0; rank < std::ssize(devices); ++rank) {
      ranks_.emplace_back(process_, *devices[rank], hosts_->communicator(rank),
                          MeshPlace{options.first_rank + rank, options.mesh});
    }
  }

  Communicator& communicator(int rank) override { return ranks_[rank]; }

  void Reset() override {
    process_.Fail(AnotherRankFailed());
    for (NcclRank& rank : ranks_) rank.Reset();
    process_.Reset();
  }

 private:
  const std::unique_ptr<CommunicatorGroup> hosts_;
  NcclProcess process_;
  std::deque<NcclRank> ranks_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CommunicatorGroup>> MakeGroup(
    std::span<CudaDevice* const> devices, std::unique_ptr<CommunicatorGroup> hosts,
    const CudaGroupOptions& options) {
  if (options.mesh.ranks() == 1) {
    LOCKSTEP_ASSIGN_OR_RETURN(Owned<CUevent> event, devices[0]->gpu().NewEvent());
    return std::make_unique<Lone>(*devices[0], std::move(event));
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const Nccl* nccl, OpenNccl());
  return std::make_unique<Group>(*nccl, devices, std::move(hosts), options);
}

}  // namespace lockstep::runtime::cuda
