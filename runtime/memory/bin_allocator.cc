#include "runtime/memory/bin_allocator.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "runtime/base/rounding.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace lockstep::runtime {
namespace {

// Far beyond any machine, and low enough that no sum of sizes here overflows.
constexpr int64_t kMaxBytes = int64_t{1} << 60;

constexpr int64_t kSmallGranule = int64_t{64} << 10;
constexpr int64_t kLargeGranule = int64_t{2} << 20;  // a huge page

// Four bins for each power of two.
int BinOf(int64_t bytes) {
  const int log = std::bit_width(static_cast<uint64_t>(bytes)) - 1;
  return 4 * log + static_cast<int>(bytes >> (log - 2) & 3);
}

}  // namespace

BinAllocator::BinAllocator(RegionSource& source, std::optional<int64_t> limit)
    : source_(source), alignment_(source.alignment()), limit_(limit) {
  bins_.fill(kNone);
}

BinAllocator::~BinAllocator() {
  for (const Span& span : spans_) {
    if (span.first != kNone) source_.Release(span.region);
  }
}

absl::StatusOr<Allocation> BinAllocator::Allocate(int64_t bytes) {
  if (bytes < 0) return Invalid("a tensor would have a negative size (", bytes, " bytes)");
  const int64_t size = RoundUp(std::clamp<int64_t>(bytes, 1, kMaxBytes), alignment_);
  int32_t id = BestFit(size);
  if (id != kNone) {
    RemoveFromBin(id);
  } else {
    if (!GrowTop(size)) {
      ReleaseFreeRegions();
      if (!GrowTop(size) && !StartRegion(size)) {
        return absl::ResourceExhaustedError(
            absl::StrCat("out of memory: ", FormatBytes(bytes), " more are needed, with ",
                         FormatBytes(stats_.in_use), " in use and ", FormatBytes(stats_.reserved),
                         " reserved", limit_ ? " under a limit of " + FormatBytes(*limit_) : ""));
      }
    }
    id = top_;
  }
  Split(id, size);

  Block& block = blocks_[id];
  block.free = false;
  ++stats_.allocations;
  stats_.in_use += size;
  stats_.peak_in_use = std::max(stats_.peak_in_use, stats_.in_use);
  const int64_t spare = top_ == kNone ? 0 : blocks_[top_].bytes;
  stats_.peak_needed = std::max(stats_.peak_needed, stats_.reserved - spare);
  std::byte* base = spans_[block.region].region.base;
  return Allocation{base == nullptr ? nullptr : base + block.offset, bytes, id};
}

void BinAllocator::Free(Allocation& allocation) {
  int32_t id = std::exchange(allocation, {}).block;
  if (id < 0) return;
  stats_.in_use -= blocks_[id].bytes;
  blocks_[id].free = true;
  if (const int32_t before = blocks_[id].before; before != kNone && blocks_[before].free) {
    RemoveFromBin(before);
    AbsorbNext(before);
    id = before;
  }
  if (const int32_t after = blocks_[id].after; after != kNone && blocks_[after].free) {
    if (after == top_) {
      top_ = id;
    } else {
      RemoveFromBin(after);
    }
    AbsorbNext(id);
  }
  if (id != top_) AddToBin(id);
}

void BinAllocator::ReleaseFreeRegions() {
  for (Span& span : spans_) {
    if (span.first == kNone || !blocks_[span.first].free || blocks_[span.first].after != kNone) {
      continue;
    }
    if (span.first == top_) {
      top_ = kNone;
    } else {
      RemoveFromBin(span.first);
    }
    DeleteBlock(span.first);
    source_.Release(span.region);
    stats_.reserved -= span.region.bytes;
    --stats_.regions;
    span = {};
  }
}

int32_t BinAllocator::NewBlock(const Block& block) {
  ++stats_.blocks;
  if (spare_ids_.empty()) {
    blocks_.push_back(block);
    return static_cast<int32_t>(blocks_.size() - 1);
  }
  const int32_t id = spare_ids_.back();
  spare_ids_.pop_back();
  blocks_[id] = block;
  return id;
}

void BinAllocator::DeleteBlock(int32_t id) {
  --stats_.blocks;
  spare_ids_.push_back(id);
}

void BinAllocator::AddToBin(int32_t id) {
  Block& block = blocks_[id];
  const int bin = BinOf(block.bytes);
  block.previous = kNone;
  block.next = std::exchange(bins_[bin], id);
  if (block.next != kNone) blocks_[block.next].previous = id;
  filled_bins_[bin / 64] |= uint64_t{1} << bin % 64;
}

void BinAllocator::RemoveFromBin(int32_t id) {
  const Block& block = blocks_[id];
  const int bin = BinOf(block.bytes);
  (block.previous == kNone ? bins_[bin] : blocks_[block.previous].next) = block.next;
  if (block.next != kNone) blocks_[block.next].previous = block.previous;
  if (bins_[bin] == kNone) filled_bins_[bin / 64] &= ~(uint64_t{1} << bin % 64);
}

// Neither block is in a bin.
void BinAllocator::AbsorbNext(int32_t id) {
  Block& block = blocks_[id];
  const int32_t absorbed = block.after;
  block.bytes += blocks_[absorbed].bytes;
  block.after = blocks_[absorbed].after;
  if (block.after != kNone) blocks_[block.after].before = id;
  DeleteBlock(absorbed);
}

// Leaves the block, which is in no bin, `bytes` long.
void BinAllocator::Split(int32_t id, int64_t bytes) {
  const Block whole = blocks_[id];
  if (whole.bytes == bytes && id != top_) return;
  const int32_t rest = NewBlock({.region = whole.region,
                                 .offset = whole.offset + bytes,
                                 .bytes = whole.bytes - bytes,
                                 .before = id,
                                 .after = whole.after});
  if (whole.after != kNone) blocks_[whole.after].before = rest;
  blocks_[id].after = rest;
  blocks_[id].bytes = bytes;
  if (id == top_) {
    top_ = rest;
  } else {
    AddToBin(rest);
  }
}

int32_t BinAllocator::BestFit(int64_t bytes) const {
  const auto rank = [&](int32_t id) {
    return std::tie(blocks_[id].bytes, blocks_[id].region, blocks_[id].offset);
  };
  for (int bin = BinOf(bytes); bin < kBins;) {
    const uint64_t filled = filled_bins_[bin / 64] >> bin % 64;
    if (filled == 0) {
      bin = (bin / 64 + 1) * 64;
      continue;
    }
    bin += std::countr_zero(filled);
    int32_t best = kNone;
    for (int32_t id = bins_[bin]; id != kNone; id = blocks_[id].next) {
      if (blocks_[id].bytes >= bytes && (best == kNone || rank(id) < rank(best))) best = id;
    }
    if (best != kNone) return best;
    ++bin;
  }
  return kNone;
}

// How much to add to a region of `from` bytes: at least `needed`, unless the limit forbids it.
int64_t BinAllocator::PaddedGrowth(int64_t from, int64_t needed) const {
  const int64_t to = from + needed;
  const int64_t padded = RoundUp(to, to < kLargeGranule / 2 ? kSmallGranule : kLargeGranule);
  const int64_t room = limit_.value_or(kMaxBytes - 1) - stats_.reserved;
  return std::min(padded - from, room / alignment_ * alignment_);
}

bool BinAllocator::GrowTop(int64_t bytes) {
  if (top_ == kNone) return false;
  Block& top = blocks_[top_];
  const int64_t needed = bytes - top.bytes;
  if (needed <= 0) return true;
  Region& region = spans_[top.region].region;
  const int64_t more = std::min(PaddedGrowth(region.bytes, needed), region.capacity - region.bytes);
  if (more < needed || !source_.Grow(region, region.bytes + more)) return false;
  region.bytes += more;
  top.bytes += more;
  NoteReserved(more);
  return true;
}

bool BinAllocator::StartRegion(int64_t bytes) {
  const int64_t padded = PaddedGrowth(0, bytes);
  const std::optional<Region> region = padded < bytes ? std::nullopt : source_.Acquire(padded);
  if (!region) return false;

  if (top_ != kNone && blocks_[top_].bytes > 0) {
    AddToBin(top_);
  } else if (top_ != kNone) {
    blocks_[blocks_[top_].before].after = kNone;
    DeleteBlock(top_);
  }
  auto span = std::ranges::find(spans_, kNone, &Span::first);
  if (span == spans_.end()) span = spans_.emplace(span);
  top_ = NewBlock({.region = static_cast<int32_t>(span - spans_.begin()), .bytes = padded});
  *span = {*region, top_};
  ++stats_.regions;
  NoteReserved(padded);
  return true;
}

void BinAllocator::NoteReserved(int64_t more) {
  ++stats_.system_requests;
  stats_.reserved += more;
  stats_.peak_reserved = std::max(stats_.peak_reserved, stats_.reserved);
}

}  // namespace lockstep::runtime
