// The library calls that a device prepared most recently, by shape.
//
// There are two generations. A call that is used moves to the young one; when that is full it
// becomes the old one, and whatever was still old is dropped. So ever-changing shapes cannot grow
// the cache past two generations.

#ifndef RUNTIME_BACKENDS_COMMON_CALL_CACHE_H_
#define RUNTIME_BACKENDS_COMMON_CALL_CACHE_H_

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "runtime/backends/common/device.h"

namespace lockstep::runtime {

template <typename Shape>
class CallCache {
 public:
  explicit CallCache(size_t generation_size) : generation_size_(generation_size) {}

  // Calls `prepare(shape)` only if the shape is not here.
  template <typename Prepare>
  absl::StatusOr<std::shared_ptr<LibraryCall>> Get(const Shape& shape, const Prepare& prepare) {
    if (const auto found = young_.find(shape); found != young_.end()) return found->second;
    auto old = old_.extract(shape);
    absl::StatusOr<std::shared_ptr<LibraryCall>> call =
        old ? std::move(old.mapped()) : prepare(shape);
    if (!call.ok()) return call;
    if (young_.size() == generation_size_) old_ = std::exchange(young_, {});
    young_.emplace(shape, *call);
    return call;
  }

 private:
  size_t generation_size_;
  absl::flat_hash_map<Shape, std::shared_ptr<LibraryCall>> young_, old_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_COMMON_CALL_CACHE_H_
