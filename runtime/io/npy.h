// One NumPy array: a magic string, a Python dict literal that describes it, then its elements.
// Nothing is ever unpickled.

#ifndef RUNTIME_IO_NPY_H_
#define RUNTIME_IO_NPY_H_

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "runtime/io/tensor.h"

namespace lockstep::runtime {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Adds the array in `npy` to `set`: as a view of `npy` if it is in our layout, and otherwise
// (Fortran order, big-endian, wide unsigned integers) as a converted copy.
absl::Status AddNpyArray(const std::string& name, std::span<const std::byte> npy, TensorSet& set);

}  // namespace lockstep::runtime

#endif  // RUNTIME_IO_NPY_H_
