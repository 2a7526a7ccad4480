// From the LLVM dialect to a shared object, through LLVM and lld in this process.

#ifndef COMPILER_CODEGEN_CPU_MACHINE_CODE_H_
#define COMPILER_CODEGEN_CPU_MACHINE_CODE_H_

#include <cstdint>
#include <vector>

#include "compiler/codegen/cpu/target.h"
#include "mlir/IR/BuiltinOps.h"
#include "passes/stage.h"

namespace llvm {
class Module;
}  // namespace llvm

namespace lockstep::cpu {

// Is given each part of the module as LLVM code, on any thread, before that is compiled.
using Adapter = llvm::function_ref<void(llvm::Module&)>;

// Compiles the module's llvm.func ops. Throws a ProgramError if that fails.
std::vector<uint8_t> emitSharedObject(mlir::ModuleOp module, const Target& target,
                                      Adapter adapt = {});

// Gives the same as the passes of stages.h and then emitSharedObject, but in far less memory: it
// takes a few kernel.func ops at a time out of the module, and all the way to machine code.
std::vector<uint8_t> compileKernels(Pass& pass);

}  // namespace lockstep::cpu

#endif  // COMPILER_CODEGEN_CPU_MACHINE_CODE_H_
