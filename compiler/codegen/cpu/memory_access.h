// Loads and stores of scalars and vectors that touch no byte for an inactive lane. A boolean is a
// byte in memory.

#ifndef COMPILER_CODEGEN_CPU_MEMORY_ACCESS_H_
#define COMPILER_CODEGEN_CPU_MEMORY_ACCESS_H_

#include "compiler/codegen/common/loop_nest.h"

namespace lockstep::cpu {

struct Access {
  Placed buffer;
  mlir::Type element;
  Placed index;  // a vector, unless the lanes share one element or are `consecutive` from it
  bool consecutive;
  Placed active;  // null if all lanes are
};

// Gives 0 in inactive lanes. The load is placed at least `depth` loops deep.
Placed emitLoad(LoopNest& nest, const Access& access, size_t depth);
void emitStore(LoopNest& nest, const Access& access, const Placed& value);
// Whether any lane is true.
Placed anyLane(LoopNest& nest, const Placed& mask);

}  // namespace lockstep::cpu

#endif  // COMPILER_CODEGEN_CPU_MEMORY_ACCESS_H_
