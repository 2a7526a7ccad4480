#include "runtime/backends/cuda/nccl_rank.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <shared_mutex>

#include "runtime/base/rounding.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime::cuda {

using plan::MeshAxis;

NcclRank::NcclRank(NcclProcess& process, CudaDevice& device, Communicator& host, MeshPlace place)
    : process_(process), device_(device), host_(host), place_(place) {
  device_.set_health([&process] { return process.failure(); });
  device_.regions().set_gate(process.gate());
}

NcclRank::~NcclRank() { device_.set_health({}); }

void NcclRank::Reset() {
  lanes_.clear();
  device_.Synchronize().IgnoreError();
  groups_.clear();
  prepared_ = false;
  prepared_lanes_.clear();
  unawaited_.clear();
}

// With only a data axis, all ranks come to the first collective together, and connect there.
absl::Status NcclRank::Prepare(std::span<const Lane> lanes) {
  const auto is_prepared = [&](Lane lane) { return prepared_lanes_.contains(lane); };
  if (place_.mesh.replica_ranks() == 1 || (prepared_ && std::ranges::all_of(lanes, is_prepared))) {
    return absl::OkStatus();
  }
  return process_.Explain(ConnectAll(lanes));
}

// Connecting waits for the other ranks, so all take the axes and the lanes in one order. It also
// maps memory, so the process's ranks do nothing else meanwhile.
absl::Status NcclRank::ConnectAll(std::span<const Lane> lanes) {
  LOCKSTEP_ASSIGN_OR_RETURN(std::byte* const scratch, Scratch());
  LOCKSTEP_RETURN_IF_ERROR(device_.Synchronize());
  LOCKSTEP_RETURN_IF_ERROR(process_.rendezvous().Meet());
  for (const MeshAxis axis : kCollectiveAxes) LOCKSTEP_RETURN_IF_ERROR(GroupOf(axis).status());
  const int stage = place_.Along(MeshAxis::Pipeline).rank;
  for (const Lane lane : lanes) {
    if (!prepared_lanes_.insert(lane).second || (lane.from != stage && lane.to != stage)) continue;
    NcclLane& end = lanes_.try_emplace(lane, process_, device_, host_, lane).first->second;
    LOCKSTEP_RETURN_IF_ERROR(end.Connect(place_, scratch));
  }
  prepared_ = true;
  return process_.rendezvous().Meet();
}

absl::StatusOr<NcclRank::Group> NcclRank::GroupOf(MeshAxis axis) {
  if (const auto found = groups_.find(axis); found != groups_.end()) return found->second;
  LOCKSTEP_ASSIGN_OR_RETURN(NcclLink* const link, process_.NewLink(device_.gpu(), place_.rank));
  if (IsAlone(axis)) return groups_[axis] = {link, false};

  struct Introduction {
    ncclUniqueId id;
    bool has_outsiders;  // its process has ranks that are not in the group
  };
  const RankPlace place = place_.Along(axis);
  const int64_t here = process_.rendezvous(place_, axis).ranks();
  Introduction own{{}, here < process_.rendezvous().ranks()};
  LOCKSTEP_ENTER(device_.gpu());
  if (place.rank == 0) LOCKSTEP_CUDA(process_.nccl(), ncclGetUniqueId, &own.id);
  LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<Introduction> all, Share(axis, own));
  LOCKSTEP_RETURN_IF_ERROR(process_.Explain(link->Connect(all[0].id, place)));
  return groups_[axis] = {
             link, here < place.ranks && std::ranges::any_of(all, &Introduction::has_outsiders)};
}

absl::StatusOr<std::byte*> NcclRank::Scratch() {
  if (scratch_ != nullptr) return scratch_.get();
  const Gpu& gpu = device_.gpu();
  LOCKSTEP_ENTER(gpu);
  const std::scoped_lock mapping(*process_.gate());
  CUdeviceptr address = 0;
  LOCKSTEP_CUDA(gpu.driver(), cuMemAlloc, &address, kNcclScratchBytes);
  scratch_ = gpu.Own(std::bit_cast<std::byte*>(address),
                     [&gpu](std::byte* owned) { gpu.driver().cuMemFree(AddressOf(owned)); });
  return scratch_.get();
}

absl::StatusOr<NcclScheduler> NcclRank::Scheduler(MeshAxis axis, bool packs) {
  if (packs) LOCKSTEP_RETURN_IF_ERROR(Scratch().status());
  return NcclScheduler(process_.nccl(), place_.Along(axis), scratch_.get());
}

template <typename T>
absl::StatusOr<std::vector<T>> NcclRank::Share(MeshAxis axis, const T& own) {
  std::vector<T> all(place_.mesh.Extent(axis));
  absl::Status status = CatchExceptions([&] {
    LOCKSTEP_RETURN_IF_ERROR(
        host_.AllGather(axis, {reinterpret_cast<const std::byte*>(&own), 1, sizeof(T),
                               std::as_writable_bytes(std::span(all)), sizeof(T)}));
    return host_.Await(0);
  });
  if (status.ok()) return all;
  process_.Fail(status);  // which ends the hosts' use of the two buffers
  return process_.Explain(status);
}

// Every rank's piece. Without a unit the hosts ask each other.
template <typename Buffer>
absl::StatusOr<std::vector<int64_t>> NcclRank::Pieces(MeshAxis axis, const Buffer& buffer,
                                                      int64_t bytes) {
  const RankPlace place = place_.Along(axis);
  std::vector<int64_t> pieces;
  if (buffer.unit != 0) {
    pieces = EvenPieces(bytes, buffer.outer, buffer.unit, place.ranks);
  } else {
    LOCKSTEP_ASSIGN_OR_RETURN(pieces, Share(axis, buffer.piece));
  }
  if (buffer.outer * pieces[place.rank] == buffer.outer * buffer.piece &&
      buffer.outer * std::reduce(pieces.begin(), pieces.end()) == bytes) {
    return pieces;
  }
  return absl::InternalError("the ranks' parts of a collective do not fit together");
}

absl::Status NcclRank::AllReduce(MeshAxis axis, std::span<const ReducedBuffer> buffers) {
  if (IsAlone(axis)) return Run(axis, {});
  LOCKSTEP_ASSIGN_OR_RETURN(const NcclScheduler scheduler, Scheduler(axis, /*packs=*/false));
  LOCKSTEP_ASSIGN_OR_RETURN(const NcclSchedule rounds, scheduler.AllReduce(buffers));
  return Run(axis, rounds, buffers, buffers);
}

absl::Status NcclRank::AllGather(MeshAxis axis, const GatheredBuffer& buffer) {
  if (IsAlone(axis)) {
    return CopyAlone(axis, buffer.from, buffer.to.data(), buffer.outer * buffer.piece);
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const auto pieces, Pieces(axis, buffer, std::ssize(buffer.to)));
  LOCKSTEP_ASSIGN_OR_RETURN(const NcclScheduler scheduler, Scheduler(axis, buffer.outer > 1));
  return Run(axis, scheduler.AllGather(buffer, pieces));
}

absl::Status NcclRank::ReduceScatter(MeshAxis axis, const ScatteredBuffer& buffer) {
  const int64_t own_bytes = buffer.outer * buffer.piece;
  if (IsAlone(axis)) return CopyAlone(axis, buffer.from.data, buffer.to, own_bytes);
  LOCKSTEP_ASSIGN_OR_RETURN(const auto pieces, Pieces(axis, buffer, buffer.from.bytes));
  LOCKSTEP_ASSIGN_OR_RETURN(const NcclScheduler scheduler, Scheduler(axis, buffer.outer > 1));
  LOCKSTEP_ASSIGN_OR_RETURN(const NcclSchedule rounds, scheduler.ReduceScatter(buffer, pieces));
  const std::array<ReducedBuffer, 2> ends = {
      buffer.from, {buffer.to, own_bytes, buffer.from.dtype, buffer.from.reduction}};
  return Run(axis, rounds, std::span(ends).first(1), ends);
}

absl::Status NcclRank::Halo(MeshAxis axis, const HaloBuffer& buffer) {
  if (IsAlone(axis)) return Run(axis, {{.before = OwnCopies(buffer, {})}});
  LOCKSTEP_ASSIGN_OR_RETURN(const NcclScheduler scheduler, Scheduler(axis, buffer.outer > 1));
  return Run(axis, scheduler.Halo(buffer));
}

absl::Status NcclRank::AllToAll(MeshAxis axis, const AllToAllBuffer& buffer) {
  if (IsAlone(axis)) {
    return CopyAlone(axis, buffer.from, buffer.to, buffer.rows * buffer.columns * buffer.unit);
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const NcclScheduler scheduler, Scheduler(axis, /*packs=*/true));
  return Run(axis, scheduler.AllToAll(buffer));
}

// It goes on the stream for collectives too, since an earlier one may still be writing its source.
absl::Status NcclRank::CopyAlone(MeshAxis axis, const std::byte* from, std::byte* to,
                                 int64_t bytes) {
  return Run(axis, {{.before = {{{1, bytes}, from, to}}}});
}

absl::Status NcclRank::Run(MeshAxis axis, const NcclSchedule& rounds,
                           std::span<const ReducedBuffer> sent,
                           std::span<const ReducedBuffer> changed) {
  const int64_t call = calls_++;
  if (rounds.empty()) return absl::OkStatus();
  LOCKSTEP_ASSIGN_OR_RETURN(const Group group, GroupOf(axis));
  LOCKSTEP_ENTER(device_.gpu());
  LOCKSTEP_ASSIGN_OR_RETURN(CUstream stream, device_.StartCollective());
  LOCKSTEP_RETURN_IF_ERROR(Recode(sent, /*encodes=*/true, stream));
  for (const NcclRound& round : rounds) {
    LOCKSTEP_RETURN_IF_ERROR(EnqueueCopies(device_.gpu(), round.before, stream));
    if (!IsAlone(axis)) {
      LOCKSTEP_RETURN_IF_ERROR(process_.Explain(Launch(axis, group, round.calls, stream)));
    }
    LOCKSTEP_RETURN_IF_ERROR(EnqueueCopies(device_.gpu(), round.after, stream));
  }
  LOCKSTEP_RETURN_IF_ERROR(Recode(changed, /*encodes=*/false, stream));
  LOCKSTEP_ASSIGN_OR_RETURN(CUevent event, group.link->Mark(stream));
  unawaited_.push_back({call, event});
  return absl::OkStatus();
}

absl::Status NcclRank::Launch(MeshAxis axis, const Group& group,
                              std::span<const NcclLink::Call> calls, CUstream stream) {
  const auto meet = [&] {
    return group.meets_across_processes ? Share(axis, std::byte{}).status()
                                        : process_.rendezvous(place_, axis).Meet();
  };
  LOCKSTEP_RETURN_IF_ERROR(meet());
  const std::shared_lock launching(*process_.gate());
  LOCKSTEP_RETURN_IF_ERROR(group.link->Launch(calls, stream));
  return meet();
}

absl::Status NcclRank::Recode(std::span<const ReducedBuffer> buffers, bool encodes,
                              CUstream stream) {
  for (const ReducedBuffer& buffer : buffers) {
    if (!TravelsAsIntegers(buffer) || buffer.bytes == 0) continue;
    const int64_t width = ByteWidth(buffer.dtype);
    kernels::OrderArguments arguments{AddressOf(buffer.data), buffer.bytes / width, width,
                                      encodes ? 1 : 0,
                                      buffer.reduction == plan::Reduction::Min ? 1 : 0};
    LOCKSTEP_RETURN_IF_ERROR(device_.own_kernels().Launch(
        {"order"}, CeilDiv(arguments.count, kernels::kThreads), &arguments, stream));
  }
  return absl::OkStatus();
}

absl::Status NcclRank::Await(int64_t later) {
  CUevent last = nullptr;
  for (; !unawaited_.empty() && unawaited_.front().call < calls_ - later; unawaited_.pop_front()) {
    last = unawaited_.front().event;
  }
  return last == nullptr ? absl::OkStatus() : device_.WaitFor(last);
}

absl::StatusOr<NcclLane*> NcclRank::Find(Lane lane, int stage) {
  const auto found = lanes_.find(lane);
  if (found != lanes_.end() && stage == place_.Along(MeshAxis::Pipeline).rank)
    return &found->second;
  return absl::InternalError("the lane was not prepared for this stage");
}

absl::Status NcclRank::Send(Lane lane, std::span<const std::byte> bytes) {
  LOCKSTEP_ASSIGN_OR_RETURN(NcclLane* const end, Find(lane, lane.from));
  return process_.Explain(end->Send(bytes));
}

absl::Status NcclRank::FinishSend(Lane lane) {
  LOCKSTEP_ASSIGN_OR_RETURN(NcclLane* const end, Find(lane, lane.from));
  return process_.Explain(end->FinishSend());
}

absl::Status NcclRank::Receive(Lane lane, std::span<std::byte> bytes) {
  LOCKSTEP_ASSIGN_OR_RETURN(NcclLane* const end, Find(lane, lane.to));
  return process_.Explain(end->Receive(bytes));
}

absl::Status NcclRank::Agree(const absl::Status& own) { return process_.Explain(host_.Agree(own)); }

void NcclRank::Abort() { process_.Fail(AnotherRankFailed()); }

}  // namespace lockstep::runtime::cuda
