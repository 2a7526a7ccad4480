// The C++ type of each element type, for the little arithmetic that the runtime does itself.

#ifndef RUNTIME_PLAN_ELEMENTS_H_
#define RUNTIME_PLAN_ELEMENTS_H_

#include <bit>
#include <cmath>
#include <cstdint>

#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

static_assert(std::endian::native == std::endian::little, "files are read and written in place");

// The upper half of a float.
class BFloat16 {
 public:
  BFloat16() = default;

  // Rounds to the nearest, and ties to even.
  explicit BFloat16(double value) {
    const auto word = std::bit_cast<uint32_t>(static_cast<float>(value));
    bits_ = std::isnan(value) ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }
  explicit operator double() const { return static_cast<float>(*this); }

 private:
  uint16_t bits_;
};

// Calls `function` with a zero of the type that holds one element of `dtype`.
template <typename Function>
auto WithElementType(plan::DType dtype, const Function& function) {
  switch (dtype) {
    case plan::DType::F32:
      return function(float{});
    case plan::DType::F64:
      return function(double{});
    case plan::DType::F16:
      return function(_Float16{});
    case plan::DType::BF16:
      return function(BFloat16{});
    case plan::DType::I64:
      return function(int64_t{});
    case plan::DType::I32:
      return function(int32_t{});
    case plan::DType::I16:
      return function(int16_t{});
    case plan::DType::I8:
      return function(int8_t{});
    case plan::DType::U8:
      return function(uint8_t{});
    case plan::DType::Bool:
      break;
  }
  return function(bool{});
}

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_ELEMENTS_H_
