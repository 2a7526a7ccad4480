// A tensor's values where the host can read them: a copy if they lie on a GPU, and otherwise the
// tensor itself.

#ifndef RUNTIME_BACKENDS_HOST_VIEW_H_
#define RUNTIME_BACKENDS_HOST_VIEW_H_

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/io/tensor.h"

namespace lockstep::runtime {

class HostView {
 public:
  // The result may point into the tensor's bytes.
  static absl::StatusOr<HostView> Of(const TensorView& tensor);

  HostView(HostView&&) = default;
  HostView& operator=(HostView&&) = default;

  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  HostView() = default;

  TensorView view_;
  std::vector<std::byte> copy_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_HOST_VIEW_H_
