// The allocator of a device's tensor memory and library workspace.
//
// Memory comes in regions. A region is a chain of blocks, each in use or free, and no two free
// blocks are neighbours. Free blocks sit in bins by size class; a request takes the smallest that
// fits, the lowest among equals, and splits off the rest.
//
// One free block is in no bin: the top, at the end of the newest region. It is used only when no
// other fits, and the region grows in place beneath it. So where a block lands does not depend on
// how far earlier steps grew the region: a step that repeats asks the system for nothing, and under
// changing shapes the reserve is what the single worst step needs.
//
// The bookkeeping lies outside the memory, which may belong to a GPU or not exist at all. The same
// calls always give the same offsets. One thread at a time may use an allocator, and a freed block
// may be handed out at once, so a device must run the work on it in the order given.

#ifndef RUNTIME_MEMORY_BIN_ALLOCATOR_H_
#define RUNTIME_MEMORY_BIN_ALLOCATOR_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/memory/region_source.h"

namespace lockstep::runtime {

struct Allocation {
  std::byte* data = nullptr;
  int64_t bytes = 0;   // as requested
  int32_t block = -1;  // negative if this is no allocation
};

// Bytes in use count whole blocks, so they do not depend on where the blocks lie.
struct MemoryStats {
  int64_t in_use = 0;
  int64_t peak_in_use = 0;
  int64_t reserved = 0;
  int64_t peak_reserved = 0;
  int64_t peak_needed = 0;  // the reserve less the top: the lowest limit that would have done
  int64_t allocations = 0;
  int64_t system_requests = 0;  // regions acquired or grown
  int64_t regions = 0;
  int64_t blocks = 0;  // in use or free
};

class BinAllocator {
 public:
  // Never reserves more than `limit` bytes. `source` must outlive the allocator.
  explicit BinAllocator(RegionSource& source, std::optional<int64_t> limit = std::nullopt);
  BinAllocator(const BinAllocator&) = delete;
  BinAllocator& operator=(const BinAllocator&) = delete;
  ~BinAllocator();

  // Even 0 bytes get a block of their own.
  absl::StatusOr<Allocation> Allocate(int64_t bytes);

  // Leaves `allocation` empty, and does nothing if it already is.
  void Free(Allocation& allocation);

  // Gives back to the system every region with nothing in use.
  void ReleaseFreeRegions();

  [[nodiscard]] const MemoryStats& stats() const { return stats_; }

 private:
  static constexpr int32_t kNone = -1;
  static constexpr int kBins = 256;

  struct Block {
    int32_t region = kNone;
    int64_t offset = 0;
    int64_t bytes = 0;
    bool free = true;
    int32_t before = kNone, after = kNone;   // neighbours in the region
    int32_t previous = kNone, next = kNone;  // in its bin
  };

  struct Span {
    Region region;          // empty once released
    int32_t first = kNone;  // the block at its start
  };

  int32_t NewBlock(const Block& block);
  void DeleteBlock(int32_t id);
  void AddToBin(int32_t id);
  void RemoveFromBin(int32_t id);
  void AbsorbNext(int32_t id);
  void Split(int32_t id, int64_t bytes);
  [[nodiscard]] int32_t BestFit(int64_t bytes) const;

  // Each makes the top at least `bytes` long, if it can.
  bool GrowTop(int64_t bytes);
  bool StartRegion(int64_t bytes);
  [[nodiscard]] int64_t PaddedGrowth(int64_t from, int64_t needed) const;
  void NoteReserved(int64_t more);

  RegionSource& source_;
  const int64_t alignment_;
  const std::optional<int64_t> limit_;
  std::vector<Span> spans_;
  std::vector<Block> blocks_;
  std::vector<int32_t> spare_ids_;
  std::array<int32_t, kBins> bins_{};
  std::array<uint64_t, kBins / 64> filled_bins_{};
  int32_t top_ = kNone;  // may be 0 bytes long
  MemoryStats stats_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_MEMORY_BIN_ALLOCATOR_H_
