#include "runtime/io/tensor.h"

#include "runtime/plan/dtype.h"

namespace lockstep::runtime {

AxisCut CutAtAxis(plan::DType dtype, std::span<const int64_t> shape, size_t axis) {
  AxisCut cut{.extent = shape[axis], .inner_bytes = ByteWidth(dtype)};
  for (const int64_t extent : shape.first(axis)) cut.outer *= extent;
  for (const int64_t extent : shape.subspan(axis + 1)) cut.inner_bytes *= extent;
  return cut;
}

}  // namespace lockstep::runtime
