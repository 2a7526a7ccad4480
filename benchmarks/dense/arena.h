// The memory of one comparison. It is in huge pages where the kernel offers them, as a step's is.

#ifndef BENCHMARKS_DENSE_ARENA_H_
#define BENCHMARKS_DENSE_ARENA_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <stdexcept>

#include "runtime/base/rounding.h"
#include "runtime/memory/host_regions.h"

namespace lockstep::benchmarks {

class Arena {
 public:
  Arena() {
    const auto region = regions_.Acquire(kBytes);
    if (!region) throw std::runtime_error("the benchmark needs 2 GiB of memory");
    region_ = *region;
  }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { regions_.Release(region_); }

  // Zeros, so that no contender pays for the first touch of a page.
  std::span<float> Floats(int64_t count) {
    const std::span<float> floats(reinterpret_cast<float*>(region_.base + used_), count);
    used_ += runtime::RoundUp(count * int64_t{sizeof(float)}, runtime::kBlockAlignment);
    if (used_ > kBytes) throw std::runtime_error("a comparison needs more than Arena::kBytes");
    std::ranges::fill(floats, 0.0F);
    return floats;
  }
  float* Bytes(size_t count) { return Floats(runtime::CeilDiv(count, sizeof(float))).data(); }

  void Clear() { used_ = 0; }

 private:
  static constexpr int64_t kBytes = int64_t{2} << 30;

  runtime::HostRegions regions_;
  runtime::Region region_{};
  int64_t used_ = 0;
};

}  // namespace lockstep::benchmarks

#endif  // BENCHMARKS_DENSE_ARENA_H_
