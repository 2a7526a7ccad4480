// What tests/conformance does not ask of every device.

#include "runtime/backends/cpu/cpu_device.h"
#include "runtime/backends/common/call_cache.h"
#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {
TEST(CpuDevice, RefusesOtherElementTypes) {
  const auto device = OpenCpuDevice(1);
  EXPECT_ERROR((*device)->Prepare(MatMulShape{plan::DType::F64, {}, 1, 1, 1, {1, 1}, {1, 1}}),
               "cannot be float64");
}

TEST(CallCache, KeepsWhatIsUsedAndDropsTheRest) {
  CallCache<int> cache(/*generation_size=*/4);
  std::vector<int> prepared;
  const auto get = [&](int shape) {
    ASSERT_OK(cache.Get(shape, [&](int key) -> absl::StatusOr<std::shared_ptr<LibraryCall>> {
      prepared.push_back(key);
      return nullptr;
    }));
  };
  for (int shape = 1; shape < 20; ++shape) {
    get(0);
    get(shape);
  }
  get(1);
  EXPECT_EQ(std::ranges::count(prepared, 0), 1);
  EXPECT_EQ(std::ranges::count(prepared, 1), 2);
}

}  // namespace

}  // namespace lockstep::runtime
