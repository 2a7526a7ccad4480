#include "python/native/tensors.h"

#include <algorithm>
#include <vector>

#include "python/native/errors.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/plan/dtype.h"

namespace lockstep::python {
namespace {

namespace nb = nanobind;

nb::dlpack::dtype TypeOf(plan::DType dtype) {
  using enum plan::DType;
  using Code = nb::dlpack::dtype_code;
  const Code code = dtype == Bool                                  ? Code::Bool
                    : dtype == U8                                  ? Code::UInt
                    : dtype == BF16                                ? Code::Bfloat
                    : dtype == F16 || dtype == F32 || dtype == F64 ? Code::Float
                                                                   : Code::Int;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * runtime::ByteWidth(dtype)), 1};
}

}  // namespace

absl::StatusOr<runtime::TensorView> ViewOf(const ArrayArgument& array, Memory memory) {
  const auto* dtype = std::ranges::find(plan::EnumValuesDType(), array.dtype(), TypeOf);
  if (dtype == std::end(plan::EnumValuesDType()))
    return runtime::Invalid("its element type is not supported");

  runtime::TensorView view{*dtype, {array.shape_ptr(), array.shape_ptr() + array.ndim()}, {}};
  int64_t elements = 1;
  bool dense = true;
  for (size_t axis = array.ndim(); axis-- > 0;) {
    dense &= view.shape[axis] == 1 || array.stride(axis) == elements;
    elements *= view.shape[axis];
  }
  if (elements == 0) return view;
  if (!dense) return runtime::Invalid("it must be contiguous");
  const int device = array.device_type();
  if (device == nb::device::cuda::value && memory == Memory::kAny) {
    view.gpu = array.device_id();
  } else if (device != nb::device::cpu::value && device != nb::device::cuda_host::value) {
    return runtime::Invalid("it must be in the host's memory",
                            memory == Memory::kAny ? " or on a CUDA GPU" : "");
  }
  view.bytes = {static_cast<const std::byte*>(array.data()), array.nbytes()};
  return view;
}

ArrayResult HandOver(runtime::Tensor tensor) {
  auto* kept = new runtime::Tensor(std::move(tensor));
  const nb::capsule owner(
      kept, [](void* pointer) noexcept { delete static_cast<runtime::Tensor*>(pointer); });
  const std::vector<size_t> shape(kept->shape.begin(), kept->shape.end());
  return {kept->bytes.data(),  shape.size(),          shape.data(), owner, nullptr,
          TypeOf(kept->dtype), nb::device::cpu::value};
}

runtime::TensorView ViewNamed(const std::string& name, const ArrayArgument& array, Memory memory) {
  absl::StatusOr<runtime::TensorView> view = ViewOf(array, memory);
  if (!view.ok()) Check(runtime::WithContext(runtime::Quoted(name), view.status()));
  return *std::move(view);
}

runtime::TensorMap ViewsOf(const Arrays& arrays, Memory memory) {
  runtime::TensorMap views;
  for (const auto& [name, array] : arrays) views[name] = ViewNamed(name, array, memory);
  return views;
}

std::vector<ArrayResult> HandOverAll(std::vector<runtime::Tensor> tensors) {
  std::vector<ArrayResult> arrays;
  arrays.reserve(tensors.size());
  for (runtime::Tensor& tensor : tensors) arrays.push_back(HandOver(std::move(tensor)));
  return arrays;
}

}  // namespace lockstep::python
