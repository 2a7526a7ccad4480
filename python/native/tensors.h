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

// It must be dense, row-major and in the host's memory.
absl::StatusOr<runtime::TensorView> ViewOf(const ArrayArgument& array);

// These raise what is wrong with an array, under its name.
runtime::TensorView ViewNamed(const std::string& name, const ArrayArgument& array);
runtime::TensorMap ViewsOf(const Arrays& arrays);

// The result owns the tensor. The caller must hold the GIL.
ArrayResult HandOver(runtime::Tensor tensor);
std::vector<ArrayResult> HandOverAll(std::vector<runtime::Tensor> tensors);

}  // namespace lockstep::python

#endif  // PYTHON_NATIVE_TENSORS_H_
