// Products and convolutions in bfloat16, by oneDNN's kernels for AMX and AVX512-BF16. They add in
// float32 and round each result once. The instructions take subnormal numbers for zero.

#ifndef RUNTIME_BACKENDS_CPU_BFLOAT16_H_
#define RUNTIME_BACKENDS_CPU_BFLOAT16_H_

#include <memory>

#include "runtime/backends/common/device.h"
#include "runtime/backends/cpu/onednn.h"

namespace lockstep::runtime {

// Whether oneDNN may use either set of instructions, which ONEDNN_MAX_CPU_ISA can forbid. With
// AVX-512 alone it emulates them, which is slower than float32.
bool HasBFloat16Instructions();

// Each is null if oneDNN has no fast kernel for the shape.
std::shared_ptr<LibraryCall> PrepareBFloat16(const OneDnn& library, const MatMulShape& shape);
std::shared_ptr<LibraryCall> PrepareBFloat16(const OneDnn& library, const ConvolutionShape& shape);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CPU_BFLOAT16_H_
