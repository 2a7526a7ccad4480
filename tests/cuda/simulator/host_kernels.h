// Rewrites the LLVM code of GPU kernels into functions that entry.h describes.

#ifndef TESTS_CUDA_SIMULATOR_HOST_KERNELS_H_
#define TESTS_CUDA_SIMULATOR_HOST_KERNELS_H_

#include "llvm/IR/Module.h"

namespace lockstep::simulator {

void adaptForHost(llvm::Module& module);

}  // namespace lockstep::simulator

#endif  // TESTS_CUDA_SIMULATOR_HOST_KERNELS_H_
