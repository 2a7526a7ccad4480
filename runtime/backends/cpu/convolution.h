// Convolutions and their gradients on a CPU.
//
// Activations stay channels-last, as the plan has them. The filter is plain in the plan, and is
// reordered through the workspace to or from whichever layout oneDNN's kernel prefers.

#ifndef RUNTIME_BACKENDS_CPU_CONVOLUTION_H_
#define RUNTIME_BACKENDS_CPU_CONVOLUTION_H_

#include <memory>

#include "absl/status/statusor.h"
#include "runtime/backends/common/device.h"
#include "runtime/backends/cpu/onednn.h"

namespace lockstep::runtime {

// The tensors are float32 or bfloat16. With `wide`, a filter's gradient is float32 in either case.
absl::StatusOr<std::shared_ptr<LibraryCall>> PrepareConvolution(const OneDnn& library,
                                                                const ConvolutionShape& shape,
                                                                bool wide = false);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CPU_CONVOLUTION_H_
