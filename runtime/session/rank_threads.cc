#include "runtime/session/rank_threads.h"

#include "runtime/base/status.h"
#include "runtime/base/threads.h"

namespace lockstep::runtime {

RankThreads::RankThreads(int ranks, bool spin) : spin_(spin), results_(ranks) {
  try {
    for (int rank = 1; rank < ranks; ++rank) threads_.emplace_back([this, rank] { Serve(rank); });
  } catch (...) {
    Stop();
    throw;
  }
}

RankThreads::~RankThreads() { Stop(); }

absl::Status RankThreads::Run(Task task) {
  task_ = &task;
  busy_ = threads_.size();
  ++round_;
  round_.notify_all();
  results_[0] = CatchExceptions([&] { return task(0); });
  for (uint32_t busy = busy_; busy != 0;) busy = AwaitChange(busy_, busy, spin_);

  absl::Status status;
  for (const absl::Status& result : results_) {
    if (!result.ok() && (status.ok() || absl::IsAborted(status))) status = result;
  }
  return status;
}

void RankThreads::Serve(int rank) {
  for (uint32_t round = 0;;) {
    round = AwaitChange(round_, round, spin_);
    if (task_ == nullptr) return;
    results_[rank] = CatchExceptions([&] { return (*task_)(rank); });
    if (--busy_ == 0) busy_.notify_one();
  }
}

void RankThreads::Stop() {
  task_ = nullptr;
  ++round_;
  round_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace lockstep::runtime
