#include "runtime/backends/cuda/device_regions.h"
#include "runtime/base/rounding.h"

#include <bit>
#include <numeric>
#include <utility>

namespace lockstep::runtime::cuda {

DeviceRegions::DeviceRegions(const Gpu& gpu, std::function<void()> drain)
    : gpu_(gpu), driver_(gpu.driver()), drain_(std::move(drain)) {
  kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  kind_.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu.device()};
  users_ = {{kind_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
  int supported = 0;
  driver_.cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                               gpu.device());
  const ContextGuard entered = gpu_.Enter();
  if (supported != 0 && entered.status().ok())
    driver_.cuMemGetAllocationGranularity(&page_bytes_, &kind_,
                                          CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
}

std::optional<Region> DeviceRegions::Acquire(int64_t bytes) {
  const ContextGuard entered = gpu_.Enter();
  if (bytes > gpu_.facts().memory_bytes || !entered.status().ok()) return std::nullopt;
  CUdeviceptr base = 0;
  const int64_t capacity =
      page_bytes_ == 0 ? bytes : RoundUp(gpu_.facts().memory_bytes, page_bytes_);
  if (const std::scoped_lock lock(*gate_);
      (page_bytes_ == 0 ? driver_.cuMemAlloc(&base, bytes)
                        : driver_.cuMemAddressReserve(&base, capacity, 0, 0, 0)) != CUDA_SUCCESS)
    return std::nullopt;
  const Region region{std::bit_cast<std::byte*>(base), bytes, capacity};
  if (page_bytes_ == 0 || Grow(region, bytes)) return region;
  Release(region);
  return std::nullopt;
}

bool DeviceRegions::Grow(const Region& region, int64_t bytes) {
  const ContextGuard entered = gpu_.Enter();
  if (page_bytes_ == 0 || !entered.status().ok()) return false;
  std::vector<size_t>& mappings = mappings_[AddressOf(region.base)];
  const size_t mapped = std::reduce(mappings.begin(), mappings.end());
  if (std::cmp_less_equal(bytes, mapped)) return true;
  const size_t more = RoundUp(bytes - mapped, page_bytes_);
  const CUdeviceptr end = AddressOf(region.base) + mapped;
  const std::scoped_lock lock(*gate_);
  CUmemGenericAllocationHandle pages = 0;
  if (driver_.cuMemCreate(&pages, more, &kind_, 0) != CUDA_SUCCESS) return false;
  const bool placed = driver_.cuMemMap(end, more, 0, pages, 0) == CUDA_SUCCESS;
  driver_.cuMemRelease(pages);  // The mapping keeps them.
  if (!placed) return false;
  if (driver_.cuMemSetAccess(end, more, users_.data(), users_.size()) != CUDA_SUCCESS) {
    driver_.cuMemUnmap(end, more);
    return false;
  }
  mappings.push_back(more);
  return true;
}

absl::Status DeviceRegions::ShareWith(const Gpu& peer) {
  if (!peer.CanAccess(gpu_)) return absl::OkStatus();
  LOCKSTEP_ENTER(gpu_);
  users_.push_back(
      {{CU_MEM_LOCATION_TYPE_DEVICE, peer.device()}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  for (const auto& [base, lengths] : mappings_) {
    if (const size_t bytes = std::reduce(lengths.begin(), lengths.end()); bytes > 0)
      LOCKSTEP_CUDA(driver_, cuMemSetAccess, base, bytes, &users_.back(), 1);
  }
  return absl::OkStatus();
}

void DeviceRegions::Release(const Region& region) {
  drain_();
  const std::scoped_lock lock(*gate_);
  const ContextGuard entered = gpu_.Enter();
  const CUdeviceptr base = AddressOf(region.base);
  if (page_bytes_ == 0) {
    driver_.cuMemFree(base);
    return;
  }
  CUdeviceptr next = base;
  for (const size_t bytes : mappings_[base])
    driver_.cuMemUnmap(std::exchange(next, next + bytes), bytes);
  mappings_.erase(base);
  driver_.cuMemAddressFree(base, region.capacity);
}

}  // namespace lockstep::runtime::cuda
