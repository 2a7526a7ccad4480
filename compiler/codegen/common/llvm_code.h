// The steps towards machine code that all back ends take.

#ifndef COMPILER_CODEGEN_COMMON_LLVM_CODE_H_
#define COMPILER_CODEGEN_COMMON_LLVM_CODE_H_

#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/IR/PatternMatch.h"

namespace lockstep {

// For loops, arithmetic and vectors.
void addLlvmConversions(const mlir::LLVMTypeConverter& types, mlir::RewritePatternSet& patterns);

// Runs a pipeline of LLVM's passes, such as "default<O2>".
llvm::Error optimize(llvm::Module& module, llvm::TargetMachine& machine, const char* pipeline);

}  // namespace lockstep

#endif  // COMPILER_CODEGEN_COMMON_LLVM_CODE_H_
