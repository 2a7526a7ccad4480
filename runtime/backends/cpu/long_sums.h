// Library calls whose sums are too long for float32: the depth of a product, and the pixels of a
// filter's gradient. Such a call is made a piece at a time, and the pieces' results are added up in
// double precision. A shorter one is left as it is.

#ifndef RUNTIME_BACKENDS_CPU_LONG_SUMS_H_
#define RUNTIME_BACKENDS_CPU_LONG_SUMS_H_

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "runtime/backends/common/device.h"

namespace lockstep::runtime {

bool HasLongSums(const MatMulShape& shape);
bool HasLongSums(const ConvolutionShape& shape);

// Prepares a call as it is. Its tensors are float32 or bfloat16, but the result of a piece of a
// long sum is always float32.
template <typename Shape>
using PrepareWhole = absl::FunctionRef<absl::StatusOr<std::shared_ptr<LibraryCall>>(const Shape&)>;

absl::StatusOr<std::shared_ptr<LibraryCall>> SplitLongSums(const MatMulShape& shape,
                                                           PrepareWhole<MatMulShape> prepare);
// A call that is `sequential` adds each term to one running total, and so gets shorter pieces.
absl::StatusOr<std::shared_ptr<LibraryCall>> SplitLongSums(const ConvolutionShape& shape,
                                                           bool sequential,
                                                           PrepareWhole<ConvolutionShape> prepare);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CPU_LONG_SUMS_H_
