// The Python stack that an archive records for each node.

#ifndef COMPILER_IMPORT_STACK_TRACE_H_
#define COMPILER_IMPORT_STACK_TRACE_H_

#include <string>
#include <vector>

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"

namespace lockstep::pt2 {

struct Frame {
  std::string file;
  unsigned line = 0;
  std::string code;  // empty if Python could not read the file

  bool isInsideTorch() const;
};

// Outermost first.
std::vector<Frame> readFrames(llvm::StringRef trace);

// The innermost frame outside PyTorch, or else the innermost; null if there is none.
const Frame* usersFrame(llvm::ArrayRef<Frame> frames);

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_STACK_TRACE_H_
