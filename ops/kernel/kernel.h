// The kernel dialect; see kernel.td.

#ifndef OPS_KERNEL_KERNEL_H_
#define OPS_KERNEL_KERNEL_H_

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "ops/core/dialect.h"
#include "ops/core/syntax.h"
#include "ops/size/facts.h"

#include "ops/kernel/dialect.h.inc"
#define GET_OP_CLASSES
#include "ops/kernel/kernel.h.inc"

namespace lockstep::kernel {

void registerDialects(mlir::DialectRegistry& registry);

// The most 64-bit words that a launch can pass to a GPU.
inline constexpr int64_t kMostWords = 512;

// Whether a kernel's symbol of this name may be negative.
inline bool isSigned(llvm::StringRef symbol) { return symbol.starts_with("v"); }

// What is known throughout a kernel, and then also inside one of its loops.
Facts factsIn(FuncOp kernel);
Facts factsIn(mlir::Operation* loop, Facts outside);

// The `indices` and `extents` of a kernel or a loop.
Shape indicesOf(mlir::Operation* loop);
Shape extentsOf(mlir::Operation* loop);

}  // namespace lockstep::kernel

#endif  // OPS_KERNEL_KERNEL_H_
