// Reads batches ahead of the steps, on a thread of its own.
//
// It fills its queue, then sleeps until that is half empty. Waking takes a core from a rank, so
// small batches are read several at a time.

#ifndef RUNTIME_DATA_PREFETCHER_H_
#define RUNTIME_DATA_PREFETCHER_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <stop_token>
#include <thread>

#include "absl/status/statusor.h"
#include "runtime/data/dataset.h"

namespace lockstep::runtime {

class Prefetcher {
 public:
  // Reads the batches numbered [first, end). Nobody else may read `dataset` meanwhile.
  Prefetcher(Dataset& dataset, int64_t first, int64_t end);

  // The next batch, or what was wrong with it. Call it at most once for each number.
  absl::StatusOr<Batch> Next();

 private:
  void ReadAhead(const std::stop_token& stop, Dataset& dataset, int64_t first, int64_t end);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<absl::StatusOr<Batch>> queue_;
  size_t capacity_ = 1;
  std::jthread thread_;  // last, so that it ends before the rest
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DATA_PREFETCHER_H_
