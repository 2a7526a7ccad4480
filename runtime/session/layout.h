// Which devices take part, and which rows of a batch each one gets. Rank r uses the r-th device.

#ifndef RUNTIME_SESSION_LAYOUT_H_
#define RUNTIME_SESSION_LAYOUT_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/device/device.h"
#include "runtime/executor/sizes.h"

namespace lockstep::runtime {

class Layout {
 public:
  // One CPU device.
  Layout() = default;

  // `devices` is such as "cpu:0,cpu:1". `split` is such as "1,3", or empty for equal shares.
  static absl::StatusOr<Layout> Parse(std::string_view devices, std::string_view split);

  [[nodiscard]] int ranks() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] std::string DeviceName(int rank) const;

  // CPU ranks share the cores equally, and each has at least one thread.
  [[nodiscard]] int ThreadsARank() const;

  [[nodiscard]] absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int rank) const;

  // Consecutive ranges in rank order. Each rank gets its share rounded down, and the rows left over
  // go to the largest remainders, the lower rank first among equals.
  [[nodiscard]] std::vector<RowRange> Split(int64_t rows) const;

 private:
  struct Member {
    int device = 0;
    int32_t share = 1;
  };

  std::vector<Member> members_{Member{0, 1}};
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_LAYOUT_H_
