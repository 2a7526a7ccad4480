// The runtime's tensors to and from DLPack, with no copy.

#ifndef PYTHON_NATIVE_TENSORS_H_
#define PYTHON_NATIVE_TENSORS_H_

#include "absl/status/statusor.h"
#include "dlpack/dlpack.h"
#include "runtime/io/tensor.h"

namespace lockstep::binding {

// It must be dense, row-major and in the host's memory.
absl::StatusOr<runtime::TensorView> ViewOf(const DLTensor& tensor);

// The result's deleter frees the tensor.
DLManagedTensor* HandOver(runtime::Tensor tensor);

}  // namespace lockstep::binding

#endif  // PYTHON_NATIVE_TENSORS_H_
