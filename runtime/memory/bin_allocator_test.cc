#include "runtime/memory/bin_allocator.h"

#include <algorithm>
#include <map>
#include <random>

#include "runtime/memory/host_regions.h"
#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {

// The host's regions, counted, and able to grow only so far.
class CountedRegions final : public RegionSource {
 public:
  explicit CountedRegions(int64_t growth) : growth_(growth) {}

  std::optional<Region> Acquire(int64_t bytes) override {
    std::optional<Region> region = host_.Acquire(bytes);
    if (!region) return region;
    real_[region->base] = *region;
    held_ += bytes;
    region->capacity = std::min(region->capacity, bytes + growth_);
    return region;
  }

  bool Grow(const Region& region, int64_t bytes) override {
    EXPECT_LE(bytes, region.capacity);
    held_ += bytes - region.bytes;
    return host_.Grow(region, bytes);
  }

  void Release(const Region& region) override {
    held_ -= region.bytes;
    host_.Release(real_.extract(region.base).mapped());
  }

  [[nodiscard]] int64_t held() const { return held_; }

 private:
  const int64_t growth_;
  HostRegions host_;
  std::map<std::byte*, Region> real_;
  int64_t held_ = 0;
};

int64_t RandomSize(std::mt19937_64& random) {
  const uint64_t scale = uint64_t{2} << random() % 20;
  return static_cast<int64_t>(random() % scale);
}

void CheckRandomUse(uint64_t seed, int64_t growth) {
  constexpr int64_t kLimit = 6'000'000;
  std::mt19937_64 random(seed);
  CountedRegions regions(growth);
  BinAllocator allocator(regions, kLimit);
  std::map<std::byte*, Allocation> live;
  int refusals = 0;
  for (int i = 0; i < 3000; ++i) {
    if (!live.empty() && random() % 100 < (i / 500 % 2 == 0 ? 35U : 65U)) {
      const auto victim = std::next(live.begin(), static_cast<int64_t>(random() % live.size()));
      allocator.Free(victim->second);
      live.erase(victim);
    } else if (const auto block = allocator.Allocate(RandomSize(random)); block.ok()) {
      ASSERT_EQ(reinterpret_cast<uintptr_t>(block->data) % kBlockAlignment, 0U);
      const auto [at, fresh] = live.emplace(block->data, *block);
      ASSERT_TRUE(fresh);
      if (at != live.begin())
        ASSERT_LE(std::prev(at)->first + std::prev(at)->second.bytes, at->first);
      if (std::next(at) != live.end()) ASSERT_LE(at->first + block->bytes, std::next(at)->first);
      block->data[std::max<int64_t>(0, block->bytes - 1)] = std::byte{1};
    } else {
      ASSERT_TRUE(absl::IsResourceExhausted(block.status()));
      ++refusals;
    }
    ASSERT_LE(regions.held(), kLimit);
    ASSERT_EQ(regions.held(), allocator.stats().reserved);
  }
  EXPECT_GT(refusals, 0) << "the limit was never tried";
  for (auto& [data, block] : live) allocator.Free(block);
  EXPECT_EQ(allocator.stats().in_use, 0);
  EXPECT_EQ(allocator.stats().blocks, allocator.stats().regions) << "not fully coalesced";
  allocator.ReleaseFreeRegions();
  EXPECT_EQ(regions.held(), 0);
  EXPECT_EQ(allocator.stats().blocks, 0);
}

TEST(BinAllocator, KeepsItsInvariantsUnderRandomUse) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    CheckRandomUse(seed, std::array{0, 1 << 18, 1 << 30}[seed % 3]);
  }
}

TEST(BinAllocator, TakesTheSmallestHoleThatFits) {
  HostRegions regions;
  BinAllocator allocator(regions);
  std::vector<Allocation> blocks;
  for (const int64_t bytes : {4096, 64, 1152, 64, 1088, 64, 1024, 64}) {
    blocks.push_back(*allocator.Allocate(bytes));
  }
  const std::byte* best = blocks[4].data;
  for (const int hole : {0, 2, 4, 6}) allocator.Free(blocks[hole]);
  EXPECT_EQ(allocator.Allocate(1030)->data, best);
}

TEST(BinAllocator, ReleasesFreeRegionsBeforeGivingUp) {
  CountedRegions regions(/*growth=*/0);
  BinAllocator allocator(regions, 10 << 20);
  Allocation first = *allocator.Allocate(6 << 20);
  EXPECT_ERROR(allocator.Allocate(8 << 20), "8.0 MiB more are needed, with 6.0 MiB in use");
  allocator.Free(first);
  ASSERT_OK(allocator.Allocate(8 << 20));
}

TEST(BinAllocator, RefusesImpossibleSizes) {
  HostRegions regions;
  BinAllocator allocator(regions);
  EXPECT_ERROR(allocator.Allocate(-4), "negative");
  EXPECT_ERROR(allocator.Allocate(int64_t{1} << 50), "out of memory");
  EXPECT_ERROR(allocator.Allocate(INT64_MAX), "out of memory");
}

// Activations pile up among short-lived temporaries, then go in reverse.
void TrainingStep(BinAllocator& allocator, int64_t rows) {
  std::vector<Allocation> kept;
  for (int layer = 0; layer < 40; ++layer) {
    Allocation temporary = *allocator.Allocate(rows * 4096 * (1 + layer % 4));
    kept.push_back(*allocator.Allocate(rows * 4096 * (1 + layer % 3)));
    allocator.Free(temporary);
  }
  for (; !kept.empty(); kept.pop_back()) allocator.Free(kept.back());
}

TEST(BinAllocator, ReservesLittleMoreThanThePeakUnderChangingShapes) {
  DryRegions regions;
  BinAllocator allocator(regions);
  std::mt19937_64 random(1);
  for (int step = 0; step < 300; ++step) {
    TrainingStep(allocator, static_cast<int64_t>(1 + random() % 500));
  }
  EXPECT_LE(allocator.stats().peak_reserved * 10, allocator.stats().peak_in_use * 11);

  TrainingStep(allocator, 500);
  const int64_t requests = allocator.stats().system_requests;
  for (const int64_t rows : {500, 3, 499, 500}) TrainingStep(allocator, rows);
  EXPECT_EQ(allocator.stats().system_requests, requests);
}

}  // namespace
}  // namespace lockstep::runtime
