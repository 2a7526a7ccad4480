// The parsers of JSON and of MLIR recurse, so a text's nesting is measured first.

#ifndef COMPILER_IMPORT_NESTING_H_
#define COMPILER_IMPORT_NESTING_H_

#include "llvm/ADT/StringRef.h"
#include "llvm/ADT/Twine.h"

namespace lockstep {

// Throws a ProgramError about `what` if brackets outside strings and comments nest too deeply.
void expectShallow(llvm::StringRef text, const llvm::Twine& what);

}  // namespace lockstep

#endif  // COMPILER_IMPORT_NESTING_H_
