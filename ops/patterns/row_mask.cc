#include "ops/patterns/row_mask.h"

#include "ops/core/aliasing.h"
#include "ops/views.h"

namespace lockstep {
namespace {

// A digit of the index along one axis.
struct Part {
  int64_t axis;
  Size step, extent;
};

// Of two sizes, the one that divides the other.
std::optional<Size> lesser(const Size& x, const Size& y) {
  if (exactDiv(y, x)) return x;
  return exactDiv(x, y) ? std::optional(y) : std::nullopt;
}

// Cuts the digits where axes meet. Null if an axis ends out of step with one.
std::optional<llvm::SmallVector<Part>> partsOf(const RowMask& mask, llvm::ArrayRef<Size> shape) {
  const Shape strides = denseStrides(shape);
  llvm::SmallVector<Part> parts;
  for (const auto& [low, extent] : mask.digits) {
    const Size high = low * extent;
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      const Size& stride = strides[axis];
      const Size span = stride * shape[axis];
      if (shape[axis] == 1 || exactDiv(low, span) || exactDiv(stride, high)) continue;
      const std::optional<Size> top = lesser(high, span);
      const std::optional<Size> least = lesser(low, stride);
      if (!top || !least) return std::nullopt;
      const Size bottom = *least == low ? stride : low;
      const std::optional<Size> count = exactDiv(*top, bottom);
      const std::optional<Size> step = exactDiv(bottom, stride);
      if (!count || !step) return std::nullopt;
      parts.push_back({axis, *step, *count});
    }
  }
  return parts.empty() ? std::nullopt : std::optional(parts);
}

}  // namespace

std::optional<RowMask> RowMask::over(const Tensor& kept, llvm::ArrayRef<Size> shape) {
  const llvm::ArrayRef<Size> rows = shape.take_front(kept.rank());
  const Size count = product(rows);
  if (count == 1) return std::nullopt;
  return RowMask{{{product(shape.drop_front(rows.size())), count}},
                 reshape(broadcastTo(kept, rows), count).value()};
}

std::optional<RowMask> RowMask::moved(llvm::ArrayRef<Size> from, llvm::ArrayRef<Size> to,
                                      llvm::function_ref<int64_t(int64_t)> place) const {
  const auto parts = partsOf(*this, from);
  if (!parts) return std::nullopt;
  const Shape strides = denseStrides(to);
  RowMask result{{}, flags};
  for (const Part& part : *parts) {
    const int64_t axis = place(part.axis);
    if (axis < 0) return std::nullopt;
    Digit digit{part.step * strides[axis], part.extent};
    if (!result.digits.empty() && result.digits.back().stride == digit.stride * digit.extent)
      digit.extent *= result.digits.pop_back_val().extent;
    result.digits.push_back(digit);
  }
  return result;
}

Tensor RowMask::alongAxes(Builder& b, llvm::ArrayRef<Size> shape) const {
  const auto parts = partsOf(*this, shape);
  if (!parts) return {};
  Shape extents;
  Shape spread;
  for (const Part& part : *parts) {
    if (part.extent != shape[part.axis]) return {};
    extents.push_back(part.extent);
    if (std::ssize(spread) <= part.axis) spread.resize(part.axis + 1, 1);
    spread[part.axis] = part.extent;
  }
  Axes order = llvm::to_vector(llvm::seq(std::ssize(extents)));
  llvm::sort(order, [&](int64_t x, int64_t y) { return (*parts)[x].axis < (*parts)[y].axis; });
  return reshape(transpose(reshape(b(flags), extents), order), spread);
}

}  // namespace lockstep
