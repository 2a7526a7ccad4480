// Changing a tensor's element type without changing what it says.

#ifndef RUNTIME_IO_CONVERT_H_
#define RUNTIME_IO_CONVERT_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/io/tensor.h"

namespace lockstep::runtime {

// A float may be rounded to a shorter float, but not to infinity. Every other conversion must keep
// each value exactly; the error names the first value that it cannot keep.
absl::StatusOr<Tensor> Convert(const TensorView& tensor, plan::DType dtype);

// Plans have no uint16, uint32 or uint64, so such elements, `width` bytes each, become signed ones.
absl::StatusOr<Tensor> WidenUnsigned(std::span<const std::byte> bytes, int64_t width,
                                     std::vector<int64_t> shape);

// The first element of a tensor that has one.
double FirstElement(const TensorView& tensor);

}  // namespace lockstep::runtime

#endif  // RUNTIME_IO_CONVERT_H_
