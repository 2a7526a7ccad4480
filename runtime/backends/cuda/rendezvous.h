// A place at which the threads of a process's ranks wait for each other.

#ifndef RUNTIME_BACKENDS_CUDA_RENDEZVOUS_H_
#define RUNTIME_BACKENDS_CUDA_RENDEZVOUS_H_

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include "absl/status/status.h"
#include "runtime/distributed/collectives/communicator.h"

namespace lockstep::runtime::cuda {

class Rendezvous {
 public:
  explicit Rendezvous(int64_t ranks) : ranks_(ranks) {}

  [[nodiscard]] int64_t ranks() const { return ranks_; }

  // Returns once all have come. From an Abort until a Reset, it fails at once.
  absl::Status Meet() {
    std::unique_lock lock(mutex_);
    const int64_t complete = (arrivals_++ / ranks_ + 1) * ranks_;
    if (arrivals_ == complete) changed_.notify_all();
    changed_.wait(lock, [&] { return aborted_ || arrivals_ >= complete; });
    return aborted_ ? AnotherRankFailed() : absl::OkStatus();
  }

  void Abort() {
    const std::scoped_lock lock(mutex_);
    aborted_ = true;
    changed_.notify_all();
  }

  // With no rank waiting.
  void Reset() {
    const std::scoped_lock lock(mutex_);
    aborted_ = false;
    arrivals_ = 0;
  }

 private:
  const int64_t ranks_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t arrivals_ = 0;
  bool aborted_ = false;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_RENDEZVOUS_H_
