#include "runtime/collectives/shared_memory.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/base/threads.h"
#include "runtime/collectives/reduce.h"

namespace lockstep::runtime {
namespace {

constexpr uint32_t kAborted = 1;
constexpr int64_t kCacheLineBytes = 64;

// A buffer smaller than this is reduced whole, by one rank.
constexpr int64_t kSharedReductionBytes = 4096;

absl::Status SizesDiffer() {
  return absl::InternalError("the ranks disagree about the size of a tensor that they exchange");
}

}  // namespace

class SharedMemoryGroup::Member final : public Communicator {
 public:
  Member(SharedMemoryGroup& group, int rank, int ranks)
      : group_(group), rank_(rank), copies_(ranks) {}

  absl::Status AllReduce(std::span<const ReducedBuffer> buffers) override {
    if (copies_.size() == 1) return absl::OkStatus();
    reduced_ = buffers;
    return Collectively([&] { return ReduceShare(); });
  }

  absl::Status AllGather(const GatheredBuffer& buffer) override {
    gathered_ = &buffer;
    return Collectively([&] { return Gather(); });
  }

  absl::Status Agree(const absl::Status& own) override {
    status_ = &own;
    return Collectively([&] {
      for (const auto& member : group_.members_) LOCKSTEP_RETURN_IF_ERROR(*member->status_);
      return absl::OkStatus();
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
        ReduceCopies(copies_, rank_ * share, std::min(own.bytes, (rank_ + 1) * share), own.dtype,
                     own.reduction);
      } else if (i % ranks == rank_) {
        ReduceCopies(copies_, 0, own.bytes, own.dtype, own.reduction);
      }
    }
    return absl::OkStatus();
  }

  [[nodiscard]] absl::Status Gather() const {
    const GatheredBuffer& own = *gathered_;
    int64_t bytes = 0;
    for (const auto& member : group_.members_) {
      if (member->gathered_->outer != own.outer) return SizesDiffer();
      bytes += own.outer * member->gathered_->piece;
    }
    if (bytes > std::ssize(own.to)) return SizesDiffer();
    std::byte* to = own.to.data();
    for (int64_t row = 0; row < own.outer; ++row) {
      for (const auto& member : group_.members_) {
        const GatheredBuffer& other = *member->gathered_;
        to = std::copy_n(other.from + row * other.piece, other.piece, to);
      }
    }
    return absl::OkStatus();
  }

  SharedMemoryGroup& group_;
  const int64_t rank_;
  std::vector<std::byte*> copies_;

  // What this rank has posted for the collective in progress.
  std::span<const ReducedBuffer> reduced_;
  const GatheredBuffer* gathered_ = nullptr;
  const absl::Status* status_ = nullptr;
};

SharedMemoryGroup::SharedMemoryGroup(int ranks, bool spin) : spin_(spin) {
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
