// Regions of the host's memory. Each sets aside addresses for all of the machine's memory, and
// takes pages only as it grows, huge ones where the kernel offers them.

#ifndef RUNTIME_MEMORY_HOST_REGIONS_H_
#define RUNTIME_MEMORY_HOST_REGIONS_H_

#include "runtime/memory/region_source.h"

namespace lockstep::runtime {

class HostRegions final : public RegionSource {
 public:
  std::optional<Region> Acquire(int64_t bytes) override;
  bool Grow(const Region& region, int64_t bytes) override;
  void Release(const Region& region) override;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_MEMORY_HOST_REGIONS_H_
