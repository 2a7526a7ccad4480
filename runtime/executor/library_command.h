// A MatMul or Convolution command, at the sizes of the step in progress.
//
// Empty tensors are dealt with here, so that no back end meets one: if the result has no elements
// there is nothing to do, and if an operand has none the result is zeros.

#ifndef RUNTIME_EXECUTOR_LIBRARY_COMMAND_H_
#define RUNTIME_EXECUTOR_LIBRARY_COMMAND_H_

#include <array>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "runtime/device/device.h"
#include "runtime/executor/sizes.h"
#include "runtime/memory/bin_allocator.h"

namespace lockstep::runtime {

class LibraryCommand {
 public:
  explicit LibraryCommand(const plan::Command& command) : command_(&command) {}

  // Prepares the call, unless the sizes are those of the last time.
  absl::Status Resolve(const Sizes& sizes, Device& device);

  [[nodiscard]] int64_t workspace_bytes() const { return workspace_bytes_; }

  absl::Status Run(std::span<const Allocation> buffers, Device& device, BinAllocator& allocator);

 private:
  // The bytes [begin, end) of a buffer.
  struct Window {
    uint32_t buffer = 0;
    int64_t begin = 0;
    int64_t end = 0;
  };

  absl::Status Resolve(const plan::MatMul& matmul, const Sizes& sizes, Device& device);
  absl::Status Resolve(const plan::Convolution& convolution, const Sizes& sizes, Device& device);
  [[nodiscard]] bool HasEmptyTensor() const;

  const plan::Command* command_;
  uint64_t version_ = 0;
  std::array<Window, 3> windows_;      // the two operands, then the result
  std::shared_ptr<LibraryCall> call_;  // null if a tensor is empty
  int64_t workspace_bytes_ = 0;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_EXECUTOR_LIBRARY_COMMAND_H_
