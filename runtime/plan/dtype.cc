#include "runtime/plan/dtype.h"

#include "runtime/plan/elements.h"

namespace lockstep::runtime {

int64_t ByteWidth(plan::DType dtype) {
  return WithElementType(dtype, []<typename T>(T) { return int64_t{sizeof(T)}; });
}

std::string_view DTypeName(plan::DType dtype) {
  switch (dtype) {
    case plan::DType::F32:
      return "float32";
    case plan::DType::F64:
      return "float64";
    case plan::DType::F16:
      return "float16";
    case plan::DType::BF16:
      return "bfloat16";
    case plan::DType::I64:
      return "int64";
    case plan::DType::I32:
      return "int32";
    case plan::DType::I16:
      return "int16";
    case plan::DType::I8:
      return "int8";
    case plan::DType::U8:
      return "uint8";
    case plan::DType::Bool:
      return "bool";
  }
  return "unknown";
}

std::optional<int64_t> DenseBytes(int64_t width, std::span<const int64_t> shape) {
  int64_t bytes = width;
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0 || (extent > 0 && __builtin_mul_overflow(bytes, extent, &bytes))) {
      return std::nullopt;
    }
    empty = empty || extent == 0;
  }
  return empty ? 0 : bytes;
}

}  // namespace lockstep::runtime
