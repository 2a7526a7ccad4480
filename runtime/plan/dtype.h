// Facts about element types.

#ifndef RUNTIME_PLAN_DTYPE_H_
#define RUNTIME_PLAN_DTYPE_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

int64_t ByteWidth(plan::DType dtype);

// As PyTorch spells it, such as "float32".
std::string_view DTypeName(plan::DType dtype);

// The size of a dense tensor of elements `width` bytes wide. Nothing if an extent is negative, or
// if the product of the extents other than 0 overflows; so any part of a valid shape is valid.
std::optional<int64_t> DenseBytes(int64_t width, std::span<const int64_t> shape);

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_DTYPE_H_
