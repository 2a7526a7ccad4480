// The arithmetic that the doubles of cuBLASLt and cuDNN share: strided device tensors are read
// into dense arrays of floats, and written from them.

#ifndef TESTS_CUDA_DOUBLES_ARRAYS_H_
#define TESTS_CUDA_DOUBLES_ARRAYS_H_

#include <cstdint>
#include <span>
#include <vector>
#include "runtime/plan/dtype.h"
#include "tests/cuda/doubles/machine.h"

namespace lockstep::doubles {

using Longs = std::vector<int64_t>;

struct Array {
  Array() = default;
  explicit Array(Longs shape);

  Longs shape;
  std::vector<float> values;
};

struct DeviceTensor {
  // From its first element to the end of its last.
  [[nodiscard]] int64_t bytes() const;
  [[nodiscard]] bool Overlaps(const DeviceTensor& other) const;
  // Refuses unless all of it is memory of that GPU.
  std::byte* Access(const Gpu& gpu) const;
  [[nodiscard]] Array Read(const Gpu& gpu) const;
  void Write(const Gpu& gpu, const Array& array) const;

  plan::DType dtype;
  Longs shape, strides;
  CUdeviceptr address = 0;
};

// Where each element of `shape` lies, in row-major order.
Longs Offsets(const Longs& shape, const Longs& strides);

// The strides at which a dense array of `shape` is broadcast.
Longs BroadcastStrides(const Longs& shape);

// What storing the values as `dtype` leaves of them, and what a tensor core sees of float32.
void Round(std::span<float> values, plan::DType dtype);
void RoundToTf32(std::span<float> values);

// The last two axes are the matrices, and the others broadcast.
Array Multiply(const Array& a, const Array& b);

// Adds [m, k] times [k, n] to `out`.
void AddProduct(const float* a, const float* b, float* out, int64_t m, int64_t n, int64_t k);

// Checks a library's workspace, and fills it with NaNs as any use of it might.
void Scribble(const Gpu& gpu, const void* workspace, size_t bytes);

}  // namespace lockstep::doubles

#endif  // TESTS_CUDA_DOUBLES_ARRAYS_H_
