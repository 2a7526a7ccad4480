#include "tests/conformance/bench.h"
#include <cstdlib>
#include <random>
#include "runtime/io/convert.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {
namespace {

Tensor As(const Values& values, plan::DType dtype) {
  return Convert(Floats({std::ssize(values)}, values).view(), dtype).value();
}
Values FloatsOf(const Tensor& tensor) {
  return ValuesOf<float>(Convert(tensor.view(), plan::DType::F32).value().bytes);
}

}  // namespace

DeviceAssignment LayoutUnderTest() {
  const char* given = std::getenv("LOCKSTEP_DEVICES");
  const std::string_view devices = given != nullptr ? given : "cpu:0";
  return DeviceAssignment::Parse(
             devices, "", devices.starts_with("cuda") ? plan::Backend::Cuda : plan::Backend::Cpu)
      .value();
}

Values RandomValues(int64_t count) {
  std::mt19937 random(count);
  Values values(count);
  for (float& value : values) value = static_cast<float>(random() % 7) - 3;
  return values;
}

Values Rounded(const Values& values, plan::DType dtype) { return FloatsOf(As(values, dtype)); }

Dims Unravel(int64_t flat, const Dims& shape) {
  Dims index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; flat /= shape[axis])
    index[axis] = flat % shape[axis];
  return index;
}

Bench::Bench(int rank)
    : device_(LayoutUnderTest().OpenDevice(rank).value()), allocator_(device_->regions()) {}

std::byte* Bench::Allocate(int64_t bytes) { return allocator_.Allocate(bytes).value().data; }

std::byte* Bench::Put(const Values& values, plan::DType dtype) {
  const Tensor tensor = As(values, dtype);
  std::byte* to = Allocate(std::ssize(tensor.bytes));
  EXPECT_EQ(ErrorOf(device_->Upload({tensor.bytes.data(), std::ssize(tensor.bytes)}, to)),
            "no error");
  return to;
}

Values Bench::Get(const std::byte* from, int64_t count, plan::DType dtype) {
  Tensor tensor{dtype, {count}, {}};
  tensor.bytes.resize(count * ByteWidth(dtype));
  EXPECT_EQ(ErrorOf(device_->Download(from, tensor.bytes)), "no error");
  return FloatsOf(tensor);
}

}  // namespace lockstep::runtime
