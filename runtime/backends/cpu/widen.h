// Half-precision library calls on any CPU: the operands are widened into the workspace, a float32
// call runs on them, and its result is rounded. That is what a GPU computes, without its speed.
// Some processors have a faster way for bfloat16, in bfloat16.h.

#ifndef RUNTIME_BACKENDS_CPU_WIDEN_H_
#define RUNTIME_BACKENDS_CPU_WIDEN_H_

#include <memory>

#include "absl/status/statusor.h"
#include "runtime/backends/common/device.h"

namespace lockstep::runtime {

// `elements` says how many each of the call's tensors spans. The last tensor is the result.
absl::StatusOr<std::shared_ptr<LibraryCall>> Widen(std::shared_ptr<LibraryCall> call,
                                                   plan::DType dtype, const Dims& elements,
                                                   int threads);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CPU_WIDEN_H_
