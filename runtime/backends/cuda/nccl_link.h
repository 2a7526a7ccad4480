// One of a GPU's NCCL communicators, and the work that it has under way.
//
// NCCL has no time-out, and a collective whose peer is gone holds its stream for ever. So the
// communicator is non-blocking, and each call into it holds a lock: another thread can then watch
// its progress, and abort it at any time, which lets the stream go on.

#ifndef RUNTIME_BACKENDS_CUDA_NCCL_LINK_H_
#define RUNTIME_BACKENDS_CUDA_NCCL_LINK_H_

#include <array>
#include <chrono>
#include <functional>
#include <mutex>
#include <span>

#include "runtime/backends/cuda/gpu.h"

namespace lockstep::runtime::cuda {

class NcclLink {
 public:
  using Seconds = std::chrono::duration<double>;
  // Makes one of NCCL's calls.
  using Call = std::function<ncclResult_t(ncclComm_t, CUstream)>;

  // `rank` is the job's number for the GPU.
  NcclLink(const Nccl& nccl, const Gpu& gpu, int rank, Seconds timeout)
      : nccl_(nccl), gpu_(gpu), rank_(rank), timeout_(timeout) {}

  // One thread at a time calls these three, with the GPU's context current.
  absl::Status Connect(const ncclUniqueId& id, RankPlace place);
  // Returns once the calls are on the stream, which must be the same each time.
  absl::Status Launch(std::span<const Call> calls, CUstream stream);
  // Returns an event that passes no earlier than the stream's work so far, and has Watch expect it.
  absl::StatusOr<CUevent> Mark(CUstream stream);

  // For any thread. An error if NCCL has met one, or a mark has been awaited past the time-out.
  absl::Status Watch();
  void Abort();

  // The polite end, with no other thread about. It has two halves, since the ranks of a process
  // must all begin it before one waits.
  void BeginClosing();
  void Close();

 private:
  using Clock = std::chrono::steady_clock;

  // Polls until NCCL has finished what the last call began.
  absl::Status Settle(Seconds timeout);
  [[nodiscard]] absl::Status TimedOut() const;
  Owned<CUevent>& EventOf(int64_t mark) { return events_[mark % std::ssize(events_)]; }

  const Nccl& nccl_;
  const Gpu& gpu_;
  const int rank_;
  const Seconds timeout_;

  std::mutex mutex_;  // guards the rest
  ncclComm_t communicator_ = nullptr;
  bool aborted_ = false;
  // A ring. An event that is recorded again stands for a later mark, which is only safer.
  std::array<Owned<CUevent>, 256> events_;
  int64_t marked_ = 0;
  int64_t passed_ = 0;
  Clock::time_point progress_;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_NCCL_LINK_H_
