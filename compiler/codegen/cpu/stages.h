// The passes that turn kernels into CPU code. Each has a file of its name.

#ifndef COMPILER_CODEGEN_CPU_STAGES_H_
#define COMPILER_CODEGEN_CPU_STAGES_H_

#include "llvm/ADT/StringMap.h"
#include "passes/stage.h"

namespace lockstep::cpu {

void vectorize(Pass& pass);
void convertToLlvm(Pass& pass);
void registerDialects(mlir::DialectRegistry& registry);

// The parts of those passes, for kernels that have been taken out of the program's module.

// By kernel: its parameters, and its number of work items in terms of them.
using WorkItems = llvm::StringMap<std::pair<Shape, Size>>;
void vectorizeKernels(Pass& pass, mlir::Block& kernels, WorkItems& work);
void setWorkItems(Pass& pass, const WorkItems& work);
void convertKernelsToLlvm(mlir::ModuleOp module);

inline constexpr auto kStages = std::to_array<Stage>({
    {"cpu-vectorize", "Turn kernels into vector loops over a range of work items", vectorize,
     registerDialects},
    {"cpu-to-llvm", "Expand math functions, and convert kernels to the LLVM dialect", convertToLlvm,
     registerDialects},
});

}  // namespace lockstep::cpu

#endif  // COMPILER_CODEGEN_CPU_STAGES_H_
