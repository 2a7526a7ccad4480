// The order of an epoch. It is the same on every machine and with every standard library.

#ifndef RUNTIME_DATA_SHUFFLE_H_
#define RUNTIME_DATA_SHUFFLE_H_

#include <cstdint>
#include <vector>

namespace lockstep::runtime {

// A uniformly random order of [0, count) that depends on nothing but the arguments.
std::vector<int64_t> Permutation(int64_t count, int64_t seed, int64_t epoch);

}  // namespace lockstep::runtime

#endif  // RUNTIME_DATA_SHUFFLE_H_
