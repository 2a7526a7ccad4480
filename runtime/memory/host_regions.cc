#include "runtime/memory/host_regions.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>

namespace lockstep::runtime {
namespace {

constexpr int64_t kHugePageBytes = int64_t{2} << 20;

int64_t MachineBytes() {
  struct sysinfo facts{};
  if (sysinfo(&facts) != 0) return int64_t{1} << 40;
  return static_cast<int64_t>((facts.totalram + facts.totalswap) * facts.mem_unit);
}

bool AddressesAreLimited() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
}

// Sets aside addresses, with no memory yet, in whole and aligned huge pages.
std::optional<Region> Reserve(int64_t bytes) {
  const int64_t capacity = (bytes + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  void* mapped =
      mmap(nullptr, capacity + kHugePageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return std::nullopt;
  const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % kHugePageBytes;
  std::byte* base = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(base + capacity, kHugePageBytes - lead);
  madvise(base, capacity, MADV_HUGEPAGE);
  return Region{base, 0, capacity};
}

}  // namespace

std::optional<Region> HostRegions::Acquire(int64_t bytes) {
  const int64_t machine = MachineBytes();
  if (bytes > machine) return std::nullopt;
  // Under `ulimit -v`, unused addresses would starve the rest of the process.
  std::optional<Region> region = AddressesAreLimited() ? std::nullopt : Reserve(machine);
  if (!region) region = Reserve(bytes);
  if (!region) return std::nullopt;
  if (!Grow(*region, bytes)) {
    Release(*region);
    return std::nullopt;
  }
  region->bytes = bytes;
  return region;
}

bool HostRegions::Grow(const Region& region, int64_t bytes) {
  return mprotect(region.base, bytes, PROT_READ | PROT_WRITE) == 0;
}

void HostRegions::Release(const Region& region) { munmap(region.base, region.capacity); }

}  // namespace lockstep::runtime
