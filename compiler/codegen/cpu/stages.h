// The passes that turn kernels into CPU code. Each has a file of its name.

#ifndef COMPILER_CODEGEN_CPU_STAGES_H_
#define COMPILER_CODEGEN_CPU_STAGES_H_

#include "passes/stage.h"

namespace lockstep::cpu {

void vectorize(Pass& pass);
void convertToLlvm(Pass& pass);
void registerDialects(mlir::DialectRegistry& registry);

inline constexpr auto kStages = std::to_array<Stage>({
    {"cpu-vectorize", "Turn kernels into vector loops over a range of work items", vectorize,
     registerDialects},
    {"cpu-to-llvm", "Expand math functions, and convert kernels to the LLVM dialect", convertToLlvm,
     registerDialects},
});

}  // namespace lockstep::cpu

#endif  // COMPILER_CODEGEN_CPU_STAGES_H_
