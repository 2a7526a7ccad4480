// Where an allocator gets its memory: large regions from the system or from a driver.

#ifndef RUNTIME_MEMORY_REGION_SOURCE_H_
#define RUNTIME_MEMORY_REGION_SOURCE_H_

#include <cstddef>
#include <cstdint>
#include <optional>

namespace lockstep::runtime {

// The least that a source may give as its alignment.
inline constexpr int64_t kBlockAlignment = 64;

struct Region {
  std::byte* base = nullptr;  // The allocator never looks behind it. Null in a dry run.
  int64_t bytes = 0;          // usable now
  int64_t capacity = 0;       // how far it can grow in place
};

class RegionSource {
 public:
  virtual ~RegionSource() = default;

  // Every size that an allocator handles, and every address that it returns, is a multiple of this.
  [[nodiscard]] virtual int64_t alignment() const { return kBlockAlignment; }

  // A region of exactly `bytes`, or nothing if there is no room.
  virtual std::optional<Region> Acquire(int64_t bytes) = 0;

  // Makes the first `bytes` of the region's capacity usable, if there is room.
  virtual bool Grow(const Region& region, int64_t bytes) = 0;

  virtual void Release(const Region& region) = 0;
};

// Regions with no memory behind them, for finding out what a sequence of allocations would take.
class DryRegions final : public RegionSource {
 public:
  explicit DryRegions(int64_t alignment = kBlockAlignment) : alignment_(alignment) {}

  [[nodiscard]] int64_t alignment() const override { return alignment_; }
  std::optional<Region> Acquire(int64_t bytes) override {
    return Region{nullptr, bytes, INT64_MAX};
  }
  bool Grow(const Region& region, int64_t bytes) override { return true; }
  void Release(const Region& region) override {}

 private:
  int64_t alignment_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_MEMORY_REGION_SOURCE_H_
