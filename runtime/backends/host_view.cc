#include "runtime/backends/host_view.h"

#include "absl/strings/str_cat.h"
#include "runtime/backends/cuda/backend.h"
#include "runtime/base/status.h"

namespace lockstep::runtime {

absl::StatusOr<HostView> HostView::Of(const TensorView& tensor) {
  HostView host;
  host.view_ = {tensor.dtype, tensor.shape, tensor.bytes};
  if (!tensor.gpu) return host;
  host.copy_.resize(tensor.bytes.size());
  LOCKSTEP_RETURN_IF_ERROR(
      WithContext(absl::StrCat("cannot copy from cuda:", *tensor.gpu),
                  DownloadFromGpu(*tensor.gpu, tensor.bytes.data(), host.copy_)));
  host.view_.bytes = host.copy_;
  return host;
}

}  // namespace lockstep::runtime
