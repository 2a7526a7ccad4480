#include "runtime/distributed/collectives/shared_memory.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/base/threads.h"
#include "runtime/distributed/collectives/interleave.h"
#include "runtime/distributed/collectives/reduce.h"

namespace lockstep::runtime {
namespace {

constexpr uint32_t kAborted = 1;
constexpr int64_t kCacheLineBytes = 64;

// A buffer smaller than this is reduced whole, by one rank.
constexpr int64_t kSharedReductionBytes = 4096;

}  // namespace

class SharedMemoryGroup::Member final : public Communicator {
 public:
  Member(SharedMemoryGroup& group, int rank, int ranks)
      : group_(group), rank_(rank), copies_(ranks) {}

  absl::Status AllReduce(std::span<const ReducedBuffer> buffers) override {
    reduced_ = buffers;
    if (group_.bridge_ != nullptr) {
      return AcrossProcesses([&] { return group_.bridge_->AllReduce(Posted(&Member::reduced_)); });
    }
    if (copies_.size() == 1) return absl::OkStatus();
    return Collectively([&] { return ReduceShare(); });
  }

  absl::Status AllGather(const GatheredBuffer& buffer) override {
    gathered_ = buffer;
    if (group_.bridge_ != nullptr) {
      return AcrossProcesses([&] { return group_.bridge_->AllGather(Posted(&Member::gathered_)); });
    }
    return Collectively([&] { return Interleave(Posted(&Member::gathered_), buffer.to); });
  }

  absl::Status ReduceScatter(const ScatteredBuffer& buffer) override {
    scattered_ = buffer;
    if (group_.bridge_ != nullptr) {
      return AcrossProcesses(
          [&] { return group_.bridge_->ReduceScatter(Posted(&Member::scattered_)); });
    }
    return Collectively([&] { return ReduceOwnPiece(); });
  }

  absl::Status Agree(const absl::Status& own) override {
    status_ = &own;
    const auto first_error = [&] {
      for (const auto& member : group_.members_) LOCKSTEP_RETURN_IF_ERROR(*member->status_);
      return absl::OkStatus();
    };
    if (group_.bridge_ == nullptr) return Collectively(first_error);
    return AcrossProcesses([&] {
      LOCKSTEP_RETURN_IF_ERROR(first_error());
      return group_.bridge_->Commit();
    });
  }

  void Abort() override { group_.Abort(); }

 private:
  template <typename Work>
  absl::Status Collectively(const Work& work) {
    LOCKSTEP_RETURN_IF_ERROR(group_.Barrier());
    absl::Status status = CatchExceptions(work);
    status.Update(group_.Barrier());
    return status;
  }

  // Rank 0 does the work, and all get its result. It cannot replace that before all have read it,
  // since the next collective starts with a barrier.
  template <typename Work>
  absl::Status AcrossProcesses(const Work& work) {
    LOCKSTEP_RETURN_IF_ERROR(Collectively([&] {
      if (rank_ == 0) group_.bridged_ = CatchExceptions(work);
      return absl::OkStatus();
    }));
    return group_.bridged_;
  }

  // An argument of every rank.
  template <typename Argument>
  [[nodiscard]] std::vector<Argument> Posted(Argument Member::* field) const {
    std::vector<Argument> arguments;
    arguments.reserve(group_.members_.size());
    for (const auto& member : group_.members_) arguments.push_back(*member.*field);
    return arguments;
  }

  absl::Status ReduceShare() {
    const int64_t ranks = std::ssize(copies_);
    for (int64_t i = 0; i < std::ssize(reduced_); ++i) {
      const ReducedBuffer& own = reduced_[i];
      for (int64_t rank = 0; rank < ranks; ++rank) {
        const ReducedBuffer& other = group_.members_[rank]->reduced_[i];
        if (other.bytes != own.bytes) return SizesDiffer();
        copies_[rank] = other.data;
      }
      if (own.bytes >= kSharedReductionBytes) {
        const int64_t share = (own.bytes / ranks / kCacheLineBytes + 1) * kCacheLineBytes;
        ReduceCopies(copies_, copies_, rank_ * share, std::min(own.bytes, (rank_ + 1) * share),
                     own.dtype, own.reduction);
      } else if (i % ranks == rank_) {
        ReduceCopies(copies_, copies_, 0, own.bytes, own.dtype, own.reduction);
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReduceOwnPiece() {
    int64_t row_bytes = 0;
    int64_t offset = 0;
    for (int64_t rank = 0; rank < std::ssize(copies_); ++rank) {
      const ScatteredBuffer& other = group_.members_[rank]->scattered_;
      if (other.from.bytes != scattered_.from.bytes) return SizesDiffer();
      if (rank == rank_) offset = row_bytes;
      row_bytes += other.piece;
      copies_[rank] = other.from.data;
    }
    if (scattered_.outer * row_bytes != scattered_.from.bytes) return SizesDiffer();
    ReducePiece(copies_, row_bytes, offset, scattered_);
    return absl::OkStatus();
  }

  SharedMemoryGroup& group_;
  const int64_t rank_;
  std::vector<std::byte*> copies_;

  // What this rank has posted for the collective in progress.
  std::span<const ReducedBuffer> reduced_;
  GatheredBuffer gathered_{};
  ScatteredBuffer scattered_{};
  const absl::Status* status_ = nullptr;
};

SharedMemoryGroup::SharedMemoryGroup(int ranks, bool spin, std::unique_ptr<ProcessBridge> bridge)
    : spin_(spin), bridge_(std::move(bridge)) {
  for (int rank = 0; rank < ranks; ++rank) {
    members_.push_back(std::make_unique<Member>(*this, rank, ranks));
  }
}

SharedMemoryGroup::~SharedMemoryGroup() = default;

Communicator& SharedMemoryGroup::communicator(int rank) { return *members_[rank]; }

void SharedMemoryGroup::Reset() {
  arrived_ = 0;
  phase_ = 0;
}

absl::Status SharedMemoryGroup::Barrier() {
  if (members_.size() == 1) return absl::OkStatus();
  const uint32_t phase = phase_.load();
  if ((phase & kAborted) == 0) {
    if (++arrived_ == members_.size()) {
      arrived_ = 0;
      phase_ += 2;
      phase_.notify_all();
      return absl::OkStatus();
    }
    // A barrier that opened counts as passed, even if a quicker rank has aborted since.
    if (AwaitChange(phase_, phase, spin_) != (phase | kAborted)) return absl::OkStatus();
  }
  return absl::AbortedError("another rank failed");
}

void SharedMemoryGroup::Abort() {
  phase_ |= kAborted;
  phase_.notify_all();
}

}  // namespace lockstep::runtime
