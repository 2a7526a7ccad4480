#include "runtime/backends/cuda/nccl_link.h"

#include <thread>
#include <utility>

namespace lockstep::runtime::cuda {
namespace {

constexpr std::chrono::seconds kTimeToClose(5);

}  // namespace

absl::Status NcclLink::Connect(const ncclUniqueId& id, RankPlace place) {
  {
    const std::scoped_lock lock(mutex_);
    if (aborted_) return AnotherRankFailed();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    LOCKSTEP_CUDA(nccl_, ncclCommInitRankConfig, &communicator_, place.ranks, id, place.rank,
                  &config);
  }
  return Settle(timeout_);
}

absl::Status NcclLink::Settle(Seconds timeout) {
  for (const Clock::time_point start = Clock::now();; std::this_thread::yield()) {
    const std::scoped_lock lock(mutex_);
    if (communicator_ == nullptr) return AnotherRankFailed();
    ncclResult_t state = ncclSuccess;
    LOCKSTEP_CUDA(nccl_, ncclCommGetAsyncError, communicator_, &state);
    if (state != ncclInProgress) return StatusOf(nccl_, state, "NCCL");
    if (Clock::now() - start > timeout) return TimedOut();
  }
}

absl::Status NcclLink::TimedOut() const {
  return absl::DeadlineExceededError(
      absl::StrCat("the GPU of rank ", rank_, " has waited ", timeout_.count(),
                   " s for the others; if that is no sign of trouble, raise --timeout"));
}

absl::Status NcclLink::Launch(std::span<const Call> calls, CUstream stream) {
  if (calls.empty()) return absl::OkStatus();
  {
    const std::scoped_lock lock(mutex_);
    if (communicator_ == nullptr) return AnotherRankFailed();
    LOCKSTEP_CUDA(nccl_, ncclGroupStart);
    absl::Status status;
    for (const Call& call : calls) {
      if (status.ok()) status = StatusOf(nccl_, call(communicator_, stream), "a collective");
    }
    status.Update(StatusOf(nccl_, nccl_.ncclGroupEnd(), "ncclGroupEnd"));
    LOCKSTEP_RETURN_IF_ERROR(status);
  }
  return Settle(timeout_);
}

absl::StatusOr<CUevent> NcclLink::Mark(CUstream stream) {
  const std::scoped_lock lock(mutex_);
  Owned<CUevent>& event = EventOf(marked_);
  if (event == nullptr) {
    LOCKSTEP_ASSIGN_OR_RETURN(event, gpu_.NewEvent());
  }
  LOCKSTEP_CUDA(gpu_.driver(), cuEventRecord, event.get(), stream);
  if (marked_++ == passed_) progress_ = Clock::now();
  return event.get();
}

absl::Status NcclLink::Watch() {
  const std::scoped_lock lock(mutex_);
  if (communicator_ == nullptr) return absl::OkStatus();
  LOCKSTEP_ENTER(gpu_);
  ncclResult_t state = ncclSuccess;
  LOCKSTEP_CUDA(nccl_, ncclCommGetAsyncError, communicator_, &state);
  LOCKSTEP_RETURN_IF_ERROR(StatusOf(nccl_, state, "NCCL"));
  // The host cannot get a whole ring ahead for long unless the GPU is moving.
  if (marked_ - passed_ > std::ssize(events_)) {
    passed_ = marked_ - std::ssize(events_);
    progress_ = Clock::now();
  }
  while (passed_ < marked_ &&
         gpu_.driver().cuEventQuery(EventOf(passed_).get()) != CUDA_ERROR_NOT_READY) {
    ++passed_;
    progress_ = Clock::now();
  }
  return passed_ < marked_ && Clock::now() - progress_ > timeout_ ? TimedOut() : absl::OkStatus();
}

void NcclLink::Abort() {
  const std::scoped_lock lock(mutex_);
  aborted_ = true;
  const ContextGuard entered = gpu_.Enter();
  if (communicator_ != nullptr) nccl_.ncclCommAbort(std::exchange(communicator_, nullptr));
}

void NcclLink::BeginClosing() {
  const ContextGuard entered = gpu_.Enter();
  if (communicator_ != nullptr && entered.status().ok()) nccl_.ncclCommFinalize(communicator_);
}

void NcclLink::Close() {
  const ContextGuard entered = gpu_.Enter();
  if (!entered.status().ok() || !Settle(kTimeToClose).ok()) return Abort();
  nccl_.ncclCommDestroy(std::exchange(communicator_, nullptr));
}

}  // namespace lockstep::runtime::cuda
