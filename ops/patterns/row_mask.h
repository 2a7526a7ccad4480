// Says of each row of a tensor whether it counts, in a form that survives reshapes and transposes.

#ifndef OPS_PATTERNS_ROW_MASK_H_
#define OPS_PATTERNS_ROW_MASK_H_

#include <optional>

#include "ops/core/builder.h"

namespace lockstep {

struct RowMask {
  // A digit of an element's row-major position: `position / stride % extent`.
  struct Digit {
    Size stride, extent;
    bool operator==(const Digit&) const = default;
  };

  // `kept` has a boolean for each element of the first axes of `shape`, or broadcasts to that. Null
  // if that is one row.
  static std::optional<RowMask> over(const Tensor& kept, llvm::ArrayRef<Size> shape);

  // For another tensor. `place` gives the number there of an axis of `from`, or -1 if it is not
  // there as it is. Null if the rows lie along such an axis.
  std::optional<RowMask> moved(llvm::ArrayRef<Size> from, llvm::ArrayRef<Size> to,
                               llvm::function_ref<int64_t(int64_t)> place) const;

  // A tensor that broadcasts to the first axes of `shape`, up to the last that counts rows. Null
  // unless the rows lie along whole axes.
  Tensor alongAxes(Builder& b, llvm::ArrayRef<Size> shape) const;

  // A row's number, outermost first. Neighbours that could be one digit are one.
  llvm::SmallVector<Digit, 2> digits;
  mlir::Value flags;  // a vector with a boolean for each row
};

}  // namespace lockstep

#endif  // OPS_PATTERNS_ROW_MASK_H_
