// The compute stream, behind a queue that turns recurring work into CUDA graphs.
//
// Work is described in full, addresses and sizes included, and held back until a batch of it is
// complete. A batch that has been seen often enough is captured, and from then on is one graph
// launch. It is recognised by its description, so a graph is never replayed on other memory or
// other sizes, and the same holds for programs with micro-batches or sizes that the data decides.
// Collectives lie between batches, so ranks need not agree on what they capture.

#ifndef RUNTIME_BACKENDS_CUDA_WORK_QUEUE_H_
#define RUNTIME_BACKENDS_CUDA_WORK_QUEUE_H_

#include <memory>
#include <span>
#include <vector>
#include "absl/container/flat_hash_map.h"
#include "runtime/backends/common/device.h"
#include "runtime/backends/cuda/gpu.h"

namespace lockstep::runtime::cuda {

class WorkQueue;

// A library call that goes through the queue.
class QueuedCall : public LibraryCall, public std::enable_shared_from_this<QueuedCall> {
 public:
  QueuedCall(WorkQueue& queue, int64_t workspace_bytes)
      : queue_(queue), workspace_bytes_(workspace_bytes) {}

  [[nodiscard]] int64_t workspace_bytes() const final { return workspace_bytes_; }
  absl::Status Run(std::span<std::byte* const> tensors, std::byte* workspace) final;

  // Hands the call to its library, on the queue's stream.
  virtual absl::Status Issue(std::span<const CUdeviceptr> tensors, void* workspace) = 0;

 private:
  WorkQueue& queue_;
  const int64_t workspace_bytes_;
};

struct Kernel {
  CUfunction function;
  uint32_t threads;
};

class WorkQueue {
 public:
  WorkQueue(const Gpu& gpu, Owned<CUstream> stream)
      : gpu_(gpu), driver_(gpu.driver()), stream_(std::move(stream)) {}

  // Flush before putting anything on it directly.
  [[nodiscard]] CUstream stream() const { return stream_.get(); }

  absl::Status Launch(const Kernel& kernel, const KernelCall& call);
  absl::Status Call(std::shared_ptr<QueuedCall> call, std::span<std::byte* const> tensors,
                    std::byte* workspace);
  absl::Status Copy(const std::byte* from, std::byte* to, int64_t bytes);
  absl::Status Zero(std::byte* to, int64_t bytes);

  // Puts what is held back on the stream.
  absl::Status Flush();

  // Drops the graphs, and the library calls that they hold.
  void Forget();

 private:
  enum class Kind : uint8_t { kLaunch, kCall, kCopy, kZero };
  // Each piece of work is its kind, its length, and then that many words.
  using Description = std::vector<CUdeviceptr>;

  struct Recurring {
    int64_t times = 0;
    Owned<CUgraphExec> graph;
    std::vector<std::shared_ptr<QueuedCall>> calls;  // whose kernels the graph may use
  };

  void Begin(Kind kind, size_t words);
  absl::Status End();
  absl::Status Issue();
  absl::Status IssueOne(Kind kind, std::span<const CUdeviceptr> words);
  absl::StatusOr<Owned<CUgraphExec>> Capture();
  absl::Status Submit();

  const Gpu& gpu_;
  const Driver& driver_;
  const Owned<CUstream> stream_;
  Description held_;
  int pieces_ = 0;
  std::vector<std::shared_ptr<QueuedCall>> calls_;
  // Two generations, as in CallCache.
  absl::flat_hash_map<Description, Recurring> young_, old_;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_WORK_QUEUE_H_
