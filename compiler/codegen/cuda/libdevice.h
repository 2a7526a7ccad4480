// NVIDIA's math functions, which the build takes from the CUDA toolkit.

#ifndef COMPILER_CODEGEN_CUDA_LIBDEVICE_H_
#define COMPILER_CODEGEN_CUDA_LIBDEVICE_H_

#include <string_view>

namespace lockstep::cuda {

// LLVM bitcode. Empty if the build found no toolkit.
std::string_view libdevice();

}  // namespace lockstep::cuda

#endif  // COMPILER_CODEGEN_CUDA_LIBDEVICE_H_
