#include "runtime/io/convert.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "runtime/base/status.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/elements.h"

namespace lockstep::runtime {
namespace {

// Loads an element as an int64_t or a double, either of which holds it exactly.
template <typename T>
auto LoadWide(const std::byte* bytes) {
  if constexpr (std::is_same_v<T, bool>) {
    return static_cast<int64_t>(*bytes != std::byte{0});
  } else {
    T value;
    std::memcpy(&value, bytes, sizeof(T));
    if constexpr (std::is_integral_v<T>) {
      return static_cast<int64_t>(value);
    } else {
      return static_cast<double>(value);
    }
  }
}

bool IsInt64(double value) {
  return value >= -0x1p63 && value < 0x1p63 && std::trunc(value) == value;
}

template <typename To>
bool Narrow(int64_t value, To& result) {
  if constexpr (std::is_integral_v<To>) {
    result = static_cast<To>(value);
    return static_cast<int64_t>(result) == value;
  } else {
    result = static_cast<To>(static_cast<double>(value));
    const auto back = static_cast<double>(result);
    return IsInt64(back) && static_cast<int64_t>(back) == value;
  }
}

template <typename To>
bool Narrow(double value, To& result) {
  if constexpr (std::is_integral_v<To>) {
    return IsInt64(value) && Narrow(static_cast<int64_t>(value), result);
  } else {
    result = static_cast<To>(value);
    return std::isfinite(static_cast<double>(result)) || !std::isfinite(value);
  }
}

template <typename From, typename To>
absl::Status ConvertElements(const TensorView& from, Tensor& to) {
  const size_t count = from.bytes.size() / sizeof(From);
  to.bytes.resize(count * sizeof(To));
  for (size_t i = 0; i < count; ++i) {
    const auto value = LoadWide<From>(from.bytes.data() + i * sizeof(From));
    To result{};
    if (!Narrow(value, result)) {
      return Invalid("it is ", DTypeName(from.dtype), " where ", DTypeName(to.dtype),
                     " is needed, and its value ", value, " would not survive the conversion");
    }
    std::memcpy(to.bytes.data() + i * sizeof(To), &result, sizeof(To));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Tensor> Convert(const TensorView& tensor, plan::DType dtype) {
  Tensor result{dtype, tensor.shape, {}};
  LOCKSTEP_RETURN_IF_ERROR(WithElementType(tensor.dtype, [&]<typename From>(From) {
    return WithElementType(
        dtype, [&]<typename To>(To) { return ConvertElements<From, To>(tensor, result); });
  }));
  return result;
}

absl::StatusOr<Tensor> WidenUnsigned(std::span<const std::byte> bytes, int64_t width,
                                     std::vector<int64_t> shape) {
  Tensor result{width == 2 ? plan::DType::I32 : plan::DType::I64, std::move(shape), {}};
  const size_t wide = ByteWidth(result.dtype);
  const size_t count = bytes.size() / width;
  result.bytes.resize(count * wide);
  for (size_t i = 0; i < count; ++i) {
    uint64_t value = 0;
    std::memcpy(&value, bytes.data() + i * width, width);
    if (value > std::numeric_limits<int64_t>::max()) {
      return Invalid("its value ", value, " does not fit in int64");
    }
    std::memcpy(result.bytes.data() + i * wide, &value, wide);
  }
  return result;
}

double FirstElement(const TensorView& tensor) {
  return WithElementType(tensor.dtype, [&]<typename T>(T) {
    return static_cast<double>(LoadWide<T>(tensor.bytes.data()));
  });
}

}  // namespace lockstep::runtime
