#include "runtime/data/shuffle.h"

#include <numeric>
#include <utility>

namespace lockstep::runtime {
namespace {

// The SplitMix64 generator's output for a counter.
uint64_t Random(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace

std::vector<int64_t> Permutation(int64_t count, int64_t seed, int64_t epoch) {
  const uint64_t key = Random(Random(seed, 0), epoch);
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; i < count; ++i) {
    std::swap(order[i], order[Random(key, i) % (i + 1)]);
  }
  return order;
}

}  // namespace lockstep::runtime
