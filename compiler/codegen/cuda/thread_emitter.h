// The code of one GPU thread, for a kernel and its schedule.

#ifndef COMPILER_CODEGEN_CUDA_THREAD_EMITTER_H_
#define COMPILER_CODEGEN_CUDA_THREAD_EMITTER_H_

#include "compiler/codegen/cuda/schedule.h"
#include "mlir/IR/Block.h"

namespace lockstep::cuda {

// What the thread knows as it starts. Numbers are i64.
struct Arguments {
  mlir::Value thread, block;
  mlir::Value faults, shared;  // the second is null if the schedule needs none
  llvm::SmallVector<mlir::Value> parameters, buffers;
};

// Appends to `block`. `lanes` is the schedule's, or 1.
void emitThread(kernel::FuncOp kernel, const Schedule& schedule, const Arguments& arguments,
                int64_t lanes, mlir::Block* block);

}  // namespace lockstep::cuda

#endif  // COMPILER_CODEGEN_CUDA_THREAD_EMITTER_H_
