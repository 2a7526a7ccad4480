// The runtime's tensors to and from Python's, through DLPack and with no copy.

#ifndef PYTHON_NATIVE_TENSORS_H_
#define PYTHON_NATIVE_TENSORS_H_

#include "absl/status/statusor.h"
#include "nanobind/ndarray.h"
#include "runtime/io/tensor.h"

namespace lockstep::python {

using ArrayArgument = nanobind::ndarray<nanobind::ro>;
using Arrays = std::map<std::string, ArrayArgument>;
using ArrayResult = nanobind::ndarray<nanobind::pytorch>;

// Where an array may lie: in the host's memory, or also in that of a CUDA GPU.
enum class Memory : uint8_t { kHost, kAny };

// It must be dense and row-major. The view of an empty array has no bytes, and so names no GPU.
absl::StatusOr<runtime::TensorView> ViewOf(const ArrayArgument& array,
                                           Memory memory = Memory::kHost);

// These raise what is wrong with an array, under its name.
runtime::TensorView ViewNamed(const std::string& name, const ArrayArgument& array,
                              Memory memory = Memory::kHost);
runtime::TensorMap ViewsOf(const Arrays& arrays, Memory memory = Memory::kHost);

// The result owns the tensor. The caller must hold the GIL.
ArrayResult HandOver(runtime::Tensor tensor);
std::vector<ArrayResult> HandOverAll(std::vector<runtime::Tensor> tensors);

}  // namespace lockstep::python

#endif  // PYTHON_NATIVE_TENSORS_H_
