// NumPy's .npz: a zip archive with one NAME.npy member for each array.

#ifndef RUNTIME_IO_NPZ_H_
#define RUNTIME_IO_NPZ_H_

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"
#include "runtime/io/npy.h"
#include "runtime/io/safetensors.h"
#include "runtime/io/tensor.h"

namespace lockstep::runtime {

bool LooksLikeZip(std::span<const std::byte> file);

// Stored members become views of `file`. Compressed ones are inflated into the result. The checksum
// of each that is `used` is compared, and the others become empty tensors.
absl::StatusOr<TensorSet> ReadNpz(std::span<const std::byte> file, NameFilter used);

}  // namespace lockstep::runtime

#endif  // RUNTIME_IO_NPZ_H_
