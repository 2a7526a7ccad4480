#include "python/native/tensors.h"
#include <algorithm>
#include "runtime/base/status.h"
#include "runtime/plan/dtype.h"

namespace lockstep::binding {
namespace {

DLDataType TypeOf(plan::DType dtype) {
  using enum plan::DType;
  const DLDataTypeCode code = dtype == Bool                                  ? kDLBool
                              : dtype == U8                                  ? kDLUInt
                              : dtype == BF16                                ? kDLBfloat
                              : dtype == F16 || dtype == F32 || dtype == F64 ? kDLFloat
                                                                             : kDLInt;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * runtime::ByteWidth(dtype)), 1};
}

}  // namespace

absl::StatusOr<runtime::TensorView> ViewOf(const DLTensor& tensor) {
  const auto* dtype = std::ranges::find_if(plan::EnumValuesDType(), [&](plan::DType known) {
    const DLDataType type = TypeOf(known);
    return type.code == tensor.dtype.code && type.bits == tensor.dtype.bits &&
           tensor.dtype.lanes == 1;
  });
  if (dtype == std::end(plan::EnumValuesDType()))
    return runtime::Invalid("its element type is not supported");
  runtime::TensorView view{*dtype, {tensor.shape, tensor.shape + tensor.ndim}, {}};
  int64_t elements = 1;
  bool dense = true;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    dense &= tensor.strides == nullptr || view.shape[axis] == 1 || tensor.strides[axis] == elements;
    elements *= view.shape[axis];
  }
  if (elements == 0) return view;
  if (!dense || (tensor.device.device_type != kDLCPU && tensor.device.device_type != kDLCUDAHost))
    return runtime::Invalid("it must be contiguous, and in the host's memory");
  view.bytes = {static_cast<const std::byte*>(tensor.data) + tensor.byte_offset,
                static_cast<size_t>(elements * runtime::ByteWidth(*dtype))};
  return view;
}

DLManagedTensor* HandOver(runtime::Tensor tensor) {
  auto* kept = new runtime::Tensor(std::move(tensor));
  return new DLManagedTensor{.dl_tensor = {.data = kept->bytes.data(),
                                           .device = {kDLCPU, 0},
                                           .ndim = static_cast<int32_t>(kept->shape.size()),
                                           .dtype = TypeOf(kept->dtype),
                                           .shape = kept->shape.data()},
                             .manager_ctx = kept,
                             .deleter = [](DLManagedTensor* managed) {
                               delete static_cast<runtime::Tensor*>(managed->manager_ctx);
                               delete managed;
                             }};
}

}  // namespace lockstep::binding
