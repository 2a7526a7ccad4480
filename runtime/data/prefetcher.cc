#include "runtime/data/prefetcher.h"

#include <algorithm>

namespace lockstep::runtime {
namespace {

constexpr size_t kQueueBytes = size_t{8} << 20;
constexpr size_t kMaxQueuedBatches = 32;

// How many batches like this one to queue.
size_t CapacityFor(const absl::StatusOr<Batch>& batch) {
  if (!batch.ok()) return 1;
  size_t bytes = 1;
  for (const auto& [name, tensor] : batch->contents.tensors) bytes += tensor.bytes.size();
  return std::clamp<size_t>(kQueueBytes / bytes, 1, kMaxQueuedBatches);
}

}  // namespace

Prefetcher::Prefetcher(Dataset& dataset, int64_t first, int64_t end)
    : thread_([this, &dataset, first, end](const std::stop_token& stop) {
        ReadAhead(stop, dataset, first, end);
      }) {}

absl::StatusOr<Batch> Prefetcher::Next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !queue_.empty(); });
  absl::StatusOr<Batch> batch = std::move(queue_.front());
  queue_.pop_front();
  if (queue_.size() <= capacity_ / 2) changed_.notify_one();
  return batch;
}

void Prefetcher::ReadAhead(const std::stop_token& stop, Dataset& dataset, int64_t first,
                           int64_t end) {
  for (int64_t number = first; number < end && !stop.stop_requested(); ++number) {
    absl::StatusOr<Batch> batch = dataset.Read(number);
    std::unique_lock lock(mutex_);
    capacity_ = CapacityFor(batch);
    queue_.push_back(std::move(batch));
    changed_.notify_one();
    if (queue_.size() >= capacity_) {
      changed_.wait(lock, stop, [&] { return queue_.size() <= capacity_ / 2; });
    }
  }
}

}  // namespace lockstep::runtime
