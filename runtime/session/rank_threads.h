// One thread for each rank. Rank 0 borrows the caller's, so a single rank costs no hand-over.

#ifndef RUNTIME_SESSION_RANK_THREADS_H_
#define RUNTIME_SESSION_RANK_THREADS_H_

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace lockstep::runtime {

class RankThreads {
 public:
  using Task = absl::FunctionRef<absl::Status(int rank)>;

  // `spin` says that each rank has a core to itself. Throws if a thread cannot be started.
  RankThreads(int ranks, bool spin);
  ~RankThreads();

  // Runs the task on every rank and waits for all. Of several errors, returns that of the lowest
  // rank which did not merely stop because another had failed.
  absl::Status Run(Task task);

 private:
  void Serve(int rank);
  void Stop();

  const bool spin_;
  const Task* task_ = nullptr;  // null tells the threads to end
  std::vector<absl::Status> results_;
  std::atomic<uint32_t> round_ = 0;
  std::atomic<uint32_t> busy_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_RANK_THREADS_H_
