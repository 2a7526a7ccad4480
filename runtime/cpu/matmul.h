// Matrix products on a CPU.
//
// oneDNN sees only two-dimensional products, which its fast kernels take with any leading dimension
// and either transposition. A batch, whatever its strides, is a loop: either the threads share the
// items and each multiplies alone, or they all work on one item after another.

#ifndef RUNTIME_CPU_MATMUL_H_
#define RUNTIME_CPU_MATMUL_H_

#include <memory>

#include "absl/status/statusor.h"
#include "runtime/cpu/onednn.h"
#include "runtime/device/device.h"

namespace lockstep::runtime {

absl::StatusOr<std::shared_ptr<LibraryCall>> PrepareMatMul(const OneDnn& library,
                                                           const MatMulShape& shape);

}  // namespace lockstep::runtime

#endif  // RUNTIME_CPU_MATMUL_H_
