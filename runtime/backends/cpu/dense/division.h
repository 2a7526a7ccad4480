// How a call's work is cut along up to three axes, so that every thread of a team gets a part.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_DIVISION_H_
#define RUNTIME_BACKENDS_CPU_DENSE_DIVISION_H_

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "runtime/base/rounding.h"

namespace lockstep::runtime::dense {

// An axis that is cut only at multiples of `unit`, as evenly as that allows.
struct Axis {
  struct Part {
    int64_t first, count;
  };

  [[nodiscard]] int64_t units() const { return CeilDiv(extent, unit); }
  [[nodiscard]] int64_t Longest(int64_t parts) const {
    return std::min(extent, CeilDiv(units(), parts) * unit);
  }
  // None is empty, unless there are more parts than units.
  [[nodiscard]] Part PartOf(int64_t part, int64_t parts) const {
    const int64_t first = units() * part / parts * unit;
    return {first, std::min(extent, units() * (part + 1) / parts * unit) - first};
  }

  int64_t extent, unit = 1;
};

// How many parts each axis has.
using Division = std::array<int64_t, 3>;

// The division with at most a part for each thread whose `cost(x, y, z)` is least. Of equals, it is
// the one that cuts the earlier axes less.
template <typename Cost>
Division Cheapest(int threads, const Division& most, const Cost& cost) {
  Division best = {1, 1, 1};
  double least = INFINITY;
  for (int64_t x = 1; x <= most[0] && x <= threads; ++x) {
    for (int64_t y = 1; y <= most[1] && x * y <= threads; ++y) {
      for (int64_t z = 1; z <= most[2] && x * y * z <= threads; ++z) {
        if (const double own = cost(x, y, z); own < least) {
          least = own;
          best = {x, y, z};
        }
      }
    }
  }
  return best;
}

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_DIVISION_H_
