// The devices under test, and tensors on them. LOCKSTEP_DEVICES lists them as --devices does.

#ifndef TESTS_CONFORMANCE_BENCH_H_
#define TESTS_CONFORMANCE_BENCH_H_

#include <memory>
#include <vector>
#include "runtime/memory/bin_allocator.h"
#include "runtime/session/device_assignment.h"
#include "runtime/testing/helpers.h"

namespace lockstep::runtime {

using Values = std::vector<float>;

DeviceAssignment LayoutUnderTest();
inline bool OnGpu() { return LayoutUnderTest().backend() == plan::Backend::Cuda; }

// Small whole numbers, so that every order of summation gives the same result.
Values RandomValues(int64_t count);

// What is left of the values after a stay in that type.
Values Rounded(const Values& values, plan::DType dtype);

Dims Unravel(int64_t flat, const Dims& shape);

class Bench {
 public:
  explicit Bench(int rank = 0);

  Device& device() { return *device_; }
  std::byte* Allocate(int64_t bytes);
  std::byte* Put(const Values& values, plan::DType dtype = plan::DType::F32);
  Values Get(const std::byte* from, int64_t count, plan::DType dtype = plan::DType::F32);

  // Returns the name of the algorithm.
  template <typename Shape>
  std::string Run(const Shape& shape, const std::vector<std::byte*>& tensors) {
    const auto call = device_->Prepare(shape);
    EXPECT_EQ(ErrorOf(call), "no error");
    if (!call.ok()) return "";
    EXPECT_EQ(ErrorOf((*call)->Run(tensors, Allocate((*call)->workspace_bytes()))), "no error");
    return std::string((*call)->algorithm());
  }

 private:
  std::unique_ptr<Device> device_;
  BinAllocator allocator_;
};

}  // namespace lockstep::runtime

#endif  // TESTS_CONFORMANCE_BENCH_H_
