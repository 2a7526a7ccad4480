// Conditions under which PyTorch's ops fail, for the rules of several families.

#ifndef COMPILER_IMPORT_REQUIREMENTS_H_
#define COMPILER_IMPORT_REQUIREMENTS_H_

#include "compiler/import/context.h"

namespace lockstep::pt2 {

// The step fails if an element of `divisor`, a tensor or a number, is 0 as an `element`, unless
// there are no `dividends`.
void requireDivisor(Context& context, const Object& divisor, mlir::Type element,
                    const Size& dividends);
// For an op that has no result for no elements, as a maximum has none.
void requireElements(Context& context, const Tensor& x, llvm::ArrayRef<int64_t> axes,
                     llvm::StringRef op);

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_REQUIREMENTS_H_
