// Regions of a GPU's memory. Each sets aside addresses for all of that memory and maps pages as it
// grows. On a GPU without virtual memory management, a region is one allocation that cannot grow.

#ifndef RUNTIME_BACKENDS_CUDA_DEVICE_REGIONS_H_
#define RUNTIME_BACKENDS_CUDA_DEVICE_REGIONS_H_

#include <functional>
#include <map>
#include <memory>
#include <vector>
#include "runtime/backends/cuda/gpu.h"
#include "runtime/backends/cuda/launch_gate.h"
#include "runtime/memory/region_source.h"

namespace lockstep::runtime::cuda {

class DeviceRegions final : public RegionSource {
 public:
  // `drain` waits for all the GPU's work, which may still be using a region that is released.
  DeviceRegions(const Gpu& gpu, std::function<void()> drain);

  [[nodiscard]] int64_t alignment() const override { return kCudaBlockAlignment; }
  std::optional<Region> Acquire(int64_t bytes) override;
  bool Grow(const Region& region, int64_t bytes) override;
  void Release(const Region& region) override;

  // Lets another GPU use all the pages, present and future, if it can reach them. Peer access does
  // not cover mapped pages, and NCCL 2.21 and 2.22 write straight into a buffer of the same
  // process.
  absl::Status ShareWith(const Gpu& peer);

  // It is held while memory is mapped or unmapped.
  void set_gate(std::shared_ptr<LaunchGate> gate) { gate_ = std::move(gate); }

 private:
  const Gpu& gpu_;
  const Driver& driver_;
  const std::function<void()> drain_;
  std::shared_ptr<LaunchGate> gate_ = std::make_shared<LaunchGate>();
  CUmemAllocationProp kind_{};
  std::vector<CUmemAccessDesc> users_;
  size_t page_bytes_ = 0;                                // 0 without virtual memory management
  std::map<CUdeviceptr, std::vector<size_t>> mappings_;  // each region's, by their lengths
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_DEVICE_REGIONS_H_
