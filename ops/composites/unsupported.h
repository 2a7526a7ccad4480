// Refusing a use of an op that is valid, but that Lockstep cannot express.

#ifndef OPS_COMPOSITES_UNSUPPORTED_H_
#define OPS_COMPOSITES_UNSUPPORTED_H_

#include "ops/core/builder.h"

namespace lockstep {

// Valid PyTorch that Lockstep cannot do. The message continues the op's name: "with ...".
class Unsupported : public ProgramError {
 public:
  using ProgramError::ProgramError;
};

inline void supportOnly(bool supported, const llvm::Twine& otherwise) {
  if (!supported) throw Unsupported(otherwise);
}

}  // namespace lockstep

#endif  // OPS_COMPOSITES_UNSUPPORTED_H_
