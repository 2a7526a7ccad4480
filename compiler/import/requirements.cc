#include "compiler/import/requirements.h"

#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"

namespace lockstep::pt2 {

void requireDivisor(Context& context, const Object& divisor, mlir::Type element,
                    const Size& dividends) {
  constexpr llvm::StringLiteral kMessage =
      "this divides by 0, which PyTorch rejects for integers and Python for numbers; keep the "
      "divisor away from 0, as clamp(min=1) does";
  const Condition unused = equal(dividends, 0);
  if (divisor.kind == Object::Kind::Integer && !divisor.tensor && !divisor.literal()) {
    context.require(anyOf({notEqual(divisor.integer, 0), unused}), kMessage);
    return;
  }
  const Tensor values = context.toTensor(divisor, element);
  if (divisor.literal()) {
    if (constantValue(values) == 0) context.require(unused, kMessage);
    return;
  }
  Tensor allowed = notEqual(values, 0);
  if (context.hint(dividends).value_or(0) == 0) {
    allowed = allowed | context.toTensor(unused, allowed.element());
  }
  context.check(allowed, kMessage);
}

void requireElements(Context& context, const Tensor& x, llvm::ArrayRef<int64_t> axes,
                     llvm::StringRef op) {
  for (const int64_t axis : axes) {
    context.require(lessEqual(1, x.dim(axis)),
                    op + " needs an axis that is not empty; pad the tensor or skip such a batch");
  }
}

}  // namespace lockstep::pt2
