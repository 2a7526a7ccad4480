// Tensors: dense, row-major and little-endian.

#ifndef RUNTIME_IO_TENSOR_H_
#define RUNTIME_IO_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// Readers refuse tensors with more axes than this.
inline constexpr size_t kMaxAxes = 64;

// `bytes` may point into a mapped file and have any alignment: read elements with memcpy.
struct TensorView {
  plan::DType dtype = plan::DType::F32;
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;
  // The CUDA ordinal of the GPU that holds `bytes`, which the host then must not read. Only a
  // step's batch may lie on a GPU, and the work that writes it must have finished.
  std::optional<int> gpu;
};

using TensorMap = std::map<std::string, TensorView>;

// A tensor that owns its bytes, in the host's memory.
struct Tensor {
  plan::DType dtype = plan::DType::F32;
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;

  [[nodiscard]] TensorView view() const { return {dtype, shape, bytes}; }
};

// Named tensors, and the bytes of those that point nowhere else. It may move but not be copied.
struct TensorSet {
  TensorSet() = default;
  TensorSet(TensorSet&&) = default;
  TensorSet& operator=(TensorSet&&) = default;

  // Adds or replaces a tensor, and keeps its bytes.
  void Keep(const std::string& name, Tensor tensor) {
    tensors[name] = tensor.view();
    storage.push_back(std::move(tensor.bytes));
  }

  TensorMap tensors;
  std::vector<std::vector<std::byte>> storage;
};

inline std::vector<std::string> NamesOf(const TensorMap& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return names;
}

// A dense tensor seen as [outer, extent, inner_bytes] around one of its axes.
struct AxisCut {
  int64_t outer = 1;
  int64_t extent = 0;
  int64_t inner_bytes = 0;
};

AxisCut CutAtAxis(plan::DType dtype, std::span<const int64_t> shape, size_t axis);

}  // namespace lockstep::runtime

#endif  // RUNTIME_IO_TENSOR_H_
