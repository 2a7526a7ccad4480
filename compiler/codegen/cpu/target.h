// The instruction sets that kernels are generated for.

#ifndef COMPILER_CODEGEN_CPU_TARGET_H_
#define COMPILER_CODEGEN_CPU_TARGET_H_

#include <string>
#include <vector>

#include "llvm/ADT/StringRef.h"

namespace lockstep::cpu {

struct Target {
  std::string name;
  std::string processor;  // LLVM's name for it
  int64_t lanes;          // floats in a vector
  // A masked access costs no more than a plain one, so loops need no separate tail.
  bool cheapMasks;
  std::vector<std::string> features;  // as /proc/cpuinfo spells them
};

// `name` is a value of the recipe's `cpu` key.
Target targetNamed(llvm::StringRef name);

}  // namespace lockstep::cpu

#endif  // COMPILER_CODEGEN_CPU_TARGET_H_
