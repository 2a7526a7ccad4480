// The question that `legalize-views` puts to an op whose result PyTorch may or may not copy, and
// the op's answer.

#ifndef OPS_CORE_ALIASING_H_
#define OPS_CORE_ALIASING_H_

#include <optional>
#include <string>

#include "ops/size/facts.h"

namespace lockstep {

// How PyTorch holds the op's first operand.
struct AliasQuery {
  llvm::ArrayRef<Size> strides;
  // PyTorch may have laid it out in another order than export recorded.
  bool unsure;
  const Facts& facts;
  // Like Size::typical, but symbols differ from each other, as they may at run time.
  llvm::function_ref<int64_t(const Size&)> sample;
  // For messages: what gave it these strides, such as "the permute before it".
  llvm::function_ref<std::string()> culprit;
};

// How PyTorch holds the result.
struct Aliasing {
  Shape strides;
  // It shares the operand's memory.
  bool isView = false;
  // It is a copy here, but PyTorch shares memory at the sizes where this holds.
  std::optional<Condition> mayShare;
  bool unsure = false;
};

// The strides of a tensor whose axes lie in `order`, or row-major if that is empty.
inline Shape denseStrides(llvm::ArrayRef<Size> shape, llvm::ArrayRef<int64_t> order = {}) {
  Shape strides(shape.size());
  Size step = 1;
  for (int64_t place = std::ssize(shape) - 1; place >= 0; --place) {
    const int64_t axis = order.empty() ? place : order[place];
    strides[axis] = step;
    step *= shape[axis];
  }
  return strides;
}

}  // namespace lockstep

#endif  // OPS_CORE_ALIASING_H_
