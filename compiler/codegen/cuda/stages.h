// The passes that turn kernels into GPU code, each with a file of its name, and the PTX at their
// end.

#ifndef COMPILER_CODEGEN_CUDA_STAGES_H_
#define COMPILER_CODEGEN_CUDA_STAGES_H_

#include <array>
#include <cstdint>
#include <vector>
#include "passes/stage.h"

namespace lockstep::cuda {

// The oldest GPU that the code runs on. A driver compiles it for any newer one.
inline constexpr llvm::StringLiteral kArchitecture = "sm_80";

void mapToThreads(Pass& pass);
void convertToNvvm(Pass& pass);

void registerDialects(mlir::DialectRegistry& registry);

inline constexpr auto kStages = std::to_array<Stage>({
    {"gpu-map-to-threads", "Turn kernels into the code of one thread, in the gpu dialect",
     mapToThreads, registerDialects},
    {"gpu-to-nvvm", "Convert kernels to the LLVM and NVVM dialects", convertToNvvm,
     registerDialects},
});

// The module's kernels as PTX and a NUL. Throws a ProgramError if that fails.
std::vector<uint8_t> emitPtx(mlir::ModuleOp module);

}  // namespace lockstep::cuda

#endif  // COMPILER_CODEGEN_CUDA_STAGES_H_
