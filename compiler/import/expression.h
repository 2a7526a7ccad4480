// Python's arithmetic on Objects, and the expressions in an archive that use it.
//
// Guards are Python source, and the extents of tensors are SymPy's constructor calls, which are
// Python source too. One small parser reads both and evaluates as it goes; nothing is executed.

#ifndef COMPILER_IMPORT_EXPRESSION_H_
#define COMPILER_IMPORT_EXPRESSION_H_

#include <optional>
#include <string>

#include "compiler/import/context.h"

namespace lockstep::pt2 {

// `name` is that of a function in Python's `operator` or `math`, or a built-in such as "max".
Object applyOperator(Context& context, llvm::StringRef name, llvm::ArrayRef<Object> operands);

// Finds what `L['pair'][0].size()[1]` refers to, given {"pair", "0", "size()", "1"}.
using Locals = llvm::function_ref<Object(llvm::ArrayRef<std::string>)>;

Object evaluate(Context& context, llvm::StringRef source, Locals locals = nullptr);

// An integer expression over the archive's symbols, if a Size can express it.
std::optional<Size> archiveSize(Context& context, llvm::StringRef source);

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_EXPRESSION_H_
