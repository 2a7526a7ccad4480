#include "runtime/backends/cuda/work_queue.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace lockstep::runtime::cuda {
namespace {

// Longer batches would leave the GPU waiting for the first; shorter ones gain nothing as a graph.
constexpr int kMostPieces = 128;
constexpr int kLeastPieces = 3;
// Making a graph costs as much as issuing its work several times.
constexpr int kTimesBeforeCapture = 3;
constexpr size_t kBatchesAGeneration = 2048;
constexpr size_t kMostWords = 512;

}  // namespace

absl::Status QueuedCall::Run(std::span<std::byte* const> tensors, std::byte* workspace) {
  return queue_.Call(shared_from_this(), tensors, workspace);
}

void WorkQueue::Begin(Kind kind, size_t words) {
  held_.insert(held_.end(), {static_cast<CUdeviceptr>(kind), words});
}

absl::Status WorkQueue::End() { return ++pieces_ < kMostPieces ? absl::OkStatus() : Flush(); }

absl::Status WorkQueue::Launch(const Kernel& kernel, const KernelCall& call) {
  if (call.work_items > INT32_MAX)
    return absl::OutOfRangeError("a tensor is too large for one launch on a GPU");
  Begin(Kind::kLaunch, 4 + call.sizes.size() + call.buffers.size());
  held_.insert(held_.end(), {AddressOf(kernel.function), static_cast<CUdeviceptr>(call.work_items),
                             kernel.threads, AddressOf(call.faults)});
  held_.insert(held_.end(), call.sizes.begin(), call.sizes.end());
  for (const void* buffer : call.buffers) held_.push_back(AddressOf(buffer));
  return End();
}

absl::Status WorkQueue::Call(std::shared_ptr<QueuedCall> call, std::span<std::byte* const> tensors,
                             std::byte* workspace) {
  Begin(Kind::kCall, 2 + tensors.size());
  held_.insert(held_.end(), {AddressOf(call.get()), AddressOf(workspace)});
  for (const std::byte* tensor : tensors) held_.push_back(AddressOf(tensor));
  calls_.push_back(std::move(call));
  return End();
}

absl::Status WorkQueue::Copy(const std::byte* from, std::byte* to, int64_t bytes) {
  if (bytes == 0 || from == to) return absl::OkStatus();
  Begin(Kind::kCopy, 3);
  held_.insert(held_.end(), {AddressOf(to), AddressOf(from), static_cast<CUdeviceptr>(bytes)});
  return End();
}

absl::Status WorkQueue::Zero(std::byte* to, int64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  Begin(Kind::kZero, 2);
  held_.insert(held_.end(), {AddressOf(to), static_cast<CUdeviceptr>(bytes)});
  return End();
}

absl::Status WorkQueue::IssueOne(Kind kind, std::span<const CUdeviceptr> words) {
  if (kind == Kind::kCall)
    return std::bit_cast<QueuedCall*>(words[0])->Issue(words.subspan(2),
                                                       std::bit_cast<void*>(words[1]));
  if (kind == Kind::kCopy) {
    LOCKSTEP_CUDA(driver_, cuMemcpyDtoDAsync, words[0], words[1], words[2], stream());
  } else if (kind == Kind::kZero) {
    LOCKSTEP_CUDA(driver_, cuMemsetD8Async, words[0], 0, words[1], stream());
  } else {
    std::array<CUdeviceptr, kMostWords> parameter{};
    std::ranges::copy(words.subspan(3), parameter.begin());
    void* pointer = parameter.data();
    LOCKSTEP_CUDA(driver_, cuLaunchKernel, std::bit_cast<CUfunction>(words[0]), words[1], 1, 1,
                  words[2], 1, 1, 0, stream(), &pointer, nullptr);
  }
  return absl::OkStatus();
}

absl::Status WorkQueue::Issue() {
  for (std::span<const CUdeviceptr> rest = held_; !rest.empty(); rest = rest.subspan(2 + rest[1])) {
    LOCKSTEP_RETURN_IF_ERROR(IssueOne(static_cast<Kind>(rest[0]), rest.subspan(2, rest[1])));
  }
  return absl::OkStatus();
}

absl::StatusOr<Owned<CUgraphExec>> WorkQueue::Capture() {
  LOCKSTEP_CUDA(driver_, cuStreamBeginCapture, stream(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  const absl::Status issued = CatchExceptions([&] { return Issue(); });
  CUgraph graph = nullptr;
  LOCKSTEP_CUDA(driver_, cuStreamEndCapture, stream(), &graph);
  const Owned<CUgraph> owned = gpu_.Own(graph, driver_.cuGraphDestroy);
  LOCKSTEP_RETURN_IF_ERROR(issued);
  CUgraphExec executable = nullptr;
  LOCKSTEP_CUDA(driver_, cuGraphInstantiateWithFlags, &executable, graph, 0);
  return gpu_.Own(executable, driver_.cuGraphExecDestroy);
}

absl::Status WorkQueue::Submit() {
  LOCKSTEP_ENTER(gpu_);
  if (pieces_ < kLeastPieces) return Issue();
  auto found = young_.find(held_);
  if (found == young_.end()) {
    auto known = old_.extract(held_);
    if (young_.size() == kBatchesAGeneration) old_ = std::exchange(young_, {});
    found = young_.emplace(held_, known ? std::move(known.mapped()) : Recurring()).first;
  }
  Recurring& batch = found->second;
  if (++batch.times == kTimesBeforeCapture) {
    // Work that cannot be captured is simply issued every time.
    batch.graph = Capture().value_or(nullptr);
    batch.calls = calls_;
  }
  if (batch.graph == nullptr) return Issue();
  LOCKSTEP_CUDA(driver_, cuGraphLaunch, batch.graph.get(), stream());
  return absl::OkStatus();
}

absl::Status WorkQueue::Flush() {
  absl::Status status = CatchExceptions([&] { return Submit(); });
  held_.clear();
  calls_.clear();
  pieces_ = 0;
  return status;
}

void WorkQueue::Forget() {
  young_.clear();
  old_.clear();
}

}  // namespace lockstep::runtime::cuda
