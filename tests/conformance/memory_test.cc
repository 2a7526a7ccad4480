// Copies, and the order of a device's work.

#include <array>
#include <numeric>
#include <string>
#include "tests/conformance/bench.h"

namespace lockstep::runtime {
namespace {

Pieces PiecesOf(const Values& values) {
  return {reinterpret_cast<const std::byte*>(values.data()), 4 * std::ssize(values)};
}

TEST(Memory, CarriesTensorsOfAnySize) {
  Bench bench;
  for (const int64_t count : {0, 1, 1 << 20, 2'500'001}) {
    Values values(count);
    std::iota(values.begin(), values.end(), 0.0F);
    EXPECT_TRUE(bench.Get(bench.Put(values), count) == values) << count;
  }
}

TEST(Memory, PacksPieces) {
  Bench bench;
  const Values values = {1, 2, 3, 4, 5, 6, 7, 8};
  std::byte* to = bench.Allocate(24);
  ASSERT_OK(bench.device().Upload({PiecesOf(values).first, 8, 3, 12}, to));
  EXPECT_EQ(bench.Get(to, 6), Values({1, 2, 4, 5, 7, 8}));
}

// Each device in turn holds the pieces. They are apart, adjacent, single, empty and far apart.
TEST(Memory, OnlyAGpuTakesPiecesFromAGpu) {
  constexpr int64_t kFar = 5'000'000;
  Values values(kFar + 8);
  std::iota(values.begin(), values.end(), 0.0F);
  const DeviceAssignment layout = LayoutUnderTest();
  Bench bench;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    Bench holder(rank);
    const std::string name = layout.DeviceName(rank);
    const int gpu = std::stoi(name.substr(name.find(':') + 1));
    for (const auto& [width, count, stride] : std::vector<std::array<int64_t, 3>>{
             {2, 3, 3}, {2, 3, 2}, {5, 1, 0}, {0, 3, 3}, {2, 2, kFar}}) {
      std::byte* from = holder.Put(Values(values.begin(), values.begin() + 8 + stride));
      ASSERT_OK(holder.device().Synchronize());
      std::byte* to = bench.Allocate(4 * width * count);
      const absl::Status sent =
          bench.device().Upload({from + 4, 4 * width, count, 4 * stride, gpu}, to);
      if (!OnGpu()) {
        EXPECT_ERROR(sent, "the plan runs on CPUs");
        continue;
      }
      ASSERT_OK(sent);
      // The source may be reused at once.
      ASSERT_OK(holder.device().Zero(from, 4 * (8 + stride)));
      ASSERT_OK(holder.device().Synchronize());
      Values expected;
      for (int64_t i = 0; i < width * count; ++i)
        expected.push_back(values[1 + i / width * stride + i % width]);
      EXPECT_EQ(bench.Get(to, width * count), expected) << name << ", stride " << stride;
    }
  }
}

// Often enough for a GPU to replay it as a graph.
TEST(Memory, WorkRunsInTheOrderGiven) {
  Bench bench;
  Device& device = bench.device();
  std::byte* cell = bench.Allocate(8);
  std::byte* spare = bench.Allocate(8);
  std::byte* sum = bench.Put({0, 0});
  std::byte* ones = bench.Put({1, 1});
  for (int round = 1; round <= 20; ++round) {
    ASSERT_OK(device.Upload(PiecesOf({static_cast<float>(round), -1}), cell));
    ASSERT_OK(device.Copy(cell, spare, 8));
    ASSERT_OK(device.Zero(cell, 8));
    ASSERT_OK(device.Copy(sum, spare + 4, 4));
    bench.Run(MatMulShape{plan::DType::F32, {}, 1, 1, 2, {2, 1}, {1, 1}}, {spare, ones, sum});
  }
  EXPECT_EQ(bench.Get(sum, 2), Values({210, 0}));
  EXPECT_EQ(bench.Get(cell, 2), Values({0, 0}));
}

TEST(Memory, TheNextBatchWaitsItsTurn) {
  Bench bench;
  Device& device = bench.device();
  std::byte* stage = bench.Allocate(4);
  std::byte* all = bench.Allocate(80);
  Values expected;
  for (int64_t round = 0; round < 20; ++round) {
    ASSERT_OK(device.UploadAhead(PiecesOf({expected.emplace_back(round)}), stage));
    ASSERT_OK(device.TakeUploaded(stage, all + 4 * round, 4));
  }
  EXPECT_EQ(bench.Get(all, 20), expected);
}

TEST(Matcher, FindsTheCheapestAssignment) {
  Bench bench;
  std::byte* out = bench.Allocate(16);
  ASSERT_OK(
      bench.device().Assign({reinterpret_cast<const float*>(bench.Put({1, 2, 9, 1, 8, 9})),
                             reinterpret_cast<const int64_t*>(bench.Put({2}, plan::DType::I64)),
                             reinterpret_cast<int64_t*>(out), 1, 2, 3}));
  EXPECT_EQ(bench.Get(out, 2, plan::DType::I64), Values({1, 0}));
}

}  // namespace

}  // namespace lockstep::runtime
