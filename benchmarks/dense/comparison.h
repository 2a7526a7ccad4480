// One operation at one shape, and the contenders that compute it.
//
// A library may enter several methods. All are checked against Lockstep's result and timed briefly.
// The quickest of each library then take turns, so that a drift in the machine's speed meets all
// alike.

#ifndef BENCHMARKS_DENSE_COMPARISON_H_
#define BENCHMARKS_DENSE_COMPARISON_H_

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "benchmarks/dense/arena.h"

namespace lockstep::benchmarks {

// kOneDnnAlone is a convolution without the reorder of its filter. It shows what the reorder costs,
// and is neither checked nor ranked.
enum Column : uint8_t { kLockstep, kOneDnn, kMkl, kXsmm, kOneDnnAlone, kColumns };

struct Tensor {
  std::span<float> values;
  // A step finds a weight, its gradient or a saved activation in no cache, so each call gets
  // another copy of these.
  bool cold = false;
  bool result = false;
};

using Addresses = std::span<float* const>;

struct Contender {
  Column column;
  std::string method;
  std::function<void(Addresses)> run;
};

struct Comparison {
  std::string shape;
  double operations = 0;  // of the textbook algorithm
  std::vector<Tensor> tensors;
  std::vector<Contender> contenders;  // Lockstep is the first
};

struct Timing {
  std::string method;
  double seconds;  // the median of a call
};
using Timings = std::array<std::optional<Timing>, kColumns>;

// Uniform in [-1, 1), and the same for the same seed.
std::span<float> RandomFloats(Arena& arena, int64_t count, uint32_t seed);

// Returns the seconds of each contender's one call. Throws if a result differs from Lockstep's.
std::vector<double> Check(const Comparison& comparison, Arena& arena);

// Checks first.
Timings Measure(const Comparison& comparison, Arena& arena);

}  // namespace lockstep::benchmarks

#endif  // BENCHMARKS_DENSE_COMPARISON_H_
