// Keeps a process from mapping memory while some of its ranks are launching a collective.
//
// Mapping memory may wait for every GPU that can reach it, and keeps the process's other threads
// out of the driver meanwhile. If one of those GPUs runs a kernel of NCCL's whose counterpart such
// a thread has yet to launch, none of them ever goes on.
//
// Launches hold the gate shared. Unlike a std::shared_mutex, it always lets one in beside another,
// since the first cannot leave without the second.

#ifndef RUNTIME_BACKENDS_CUDA_LAUNCH_GATE_H_
#define RUNTIME_BACKENDS_CUDA_LAUNCH_GATE_H_

#include <condition_variable>
#include <mutex>

namespace lockstep::runtime::cuda {

class LaunchGate {
 public:
  void lock() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return launches_ == 0 && !mapping_; });
    mapping_ = true;
  }

  void unlock() {
    const std::scoped_lock lock(mutex_);
    mapping_ = false;
    changed_.notify_all();
  }

  void lock_shared() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !mapping_; });
    ++launches_;
  }

  void unlock_shared() {
    const std::scoped_lock lock(mutex_);
    if (--launches_ == 0) changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int launches_ = 0;
  bool mapping_ = false;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_LAUNCH_GATE_H_
