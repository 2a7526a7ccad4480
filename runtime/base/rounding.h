// Division that rounds up, for values of at least 0.

#ifndef RUNTIME_BASE_ROUNDING_H_
#define RUNTIME_BASE_ROUNDING_H_

#include <cstdint>

namespace lockstep::runtime {

constexpr int64_t CeilDiv(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return CeilDiv(value, unit) * unit; }

}  // namespace lockstep::runtime

#endif  // RUNTIME_BASE_ROUNDING_H_
