#include "tests/cuda/doubles/arrays.h"
#include <algorithm>
#include <cstring>
#include <numeric>
#include "runtime/plan/elements.h"

namespace lockstep::doubles {

Array::Array(Longs shape)
    : shape(std::move(shape)),
      values(std::reduce(this->shape.begin(), this->shape.end(), int64_t{1}, std::multiplies())) {}

Longs Offsets(const Longs& shape, const Longs& strides) {
  Longs offsets = {0};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    Longs longer;
    longer.reserve(offsets.size() * shape[axis]);
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < shape[axis]; ++i) longer.push_back(offset + i * strides[axis]);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

Longs BroadcastStrides(const Longs& shape) {
  Longs strides(shape.size());
  int64_t stride = 1;
  for (auto axis = std::ssize(shape) - 1; axis >= 0; stride *= shape[axis--])
    strides[axis] = shape[axis] == 1 ? 0 : stride;
  return strides;
}

int64_t DeviceTensor::bytes() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return 0;
    last += (shape[axis] - 1) * strides[axis];
  }
  return (last + 1) * runtime::ByteWidth(dtype);
}

bool DeviceTensor::Overlaps(const DeviceTensor& other) const {
  return address < other.address + other.bytes() && other.address < address + bytes();
}

std::byte* DeviceTensor::Access(const Gpu& gpu) const {
  return TheMachine().memory.Access(gpu, address, bytes(), "a tensor");
}

Array DeviceTensor::Read(const Gpu& gpu) const {
  Array array(shape);
  const Longs offsets = Offsets(shape, strides);
  runtime::WithElementType(dtype, [&]<typename T>(T) {
    const T* data = reinterpret_cast<const T*>(Access(gpu));
    for (size_t i = 0; i < offsets.size(); ++i)
      array.values[i] = static_cast<float>(data[offsets[i]]);
  });
  return array;
}

void DeviceTensor::Write(const Gpu& gpu, const Array& array) const {
  const Longs offsets = Offsets(shape, strides);
  runtime::WithElementType(dtype, [&]<typename T>(T) {
    T* data = reinterpret_cast<T*>(Access(gpu));
    for (size_t i = 0; i < offsets.size(); ++i) data[offsets[i]] = static_cast<T>(array.values[i]);
  });
}

void Round(std::span<float> values, plan::DType dtype) {
  runtime::WithElementType(dtype, [&]<typename T>(T) {
    for (float& value : values) value = static_cast<float>(static_cast<T>(value));
  });
}

void RoundToTf32(std::span<float> values) {
  for (float& value : values)
    value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~0x1fffU);
}

void AddProduct(const float* a, const float* b, float* out, int64_t m, int64_t n, int64_t k) {
  std::vector<double> row(n);
  for (int64_t i = 0; i < m; ++i) {
    std::copy_n(out + i * n, n, row.begin());
    for (int64_t inner = 0; inner < k; ++inner) {
      const double factor = a[i * k + inner];
      for (int64_t j = 0; j < n; ++j) row[j] += factor * b[inner * n + j];
    }
    std::ranges::copy(row, out + i * n);
  }
}

Array Multiply(const Array& a, const Array& b) {
  const size_t rank = a.shape.size();
  Require(b.shape.size() == rank && a.shape[rank - 1] == b.shape[rank - 2],
          CUDA_ERROR_INVALID_VALUE, "the matrices do not fit together");
  const int64_t m = a.shape[rank - 2];
  const int64_t n = b.shape[rank - 1];
  Longs shape;
  for (size_t axis = 0; axis + 2 < rank; ++axis)
    shape.push_back(std::max(a.shape[axis], b.shape[axis]));
  const Longs in_a = Offsets(shape, BroadcastStrides(a.shape));
  const Longs in_b = Offsets(shape, BroadcastStrides(b.shape));
  shape.insert(shape.end(), {m, n});
  Array out(shape);
  for (int64_t i = 0; i < std::ssize(in_a); ++i) {
    AddProduct(a.values.data() + in_a[i], b.values.data() + in_b[i], out.values.data() + i * m * n,
               m, n, a.shape[rank - 1]);
  }
  return out;
}

void Scribble(const Gpu& gpu, const void* workspace, size_t bytes) {
  if (bytes > 0)
    std::memset(TheMachine().memory.Access(gpu, workspace, bytes, "the workspace"), kPoison, bytes);
}

}  // namespace lockstep::doubles
