// Collectives among all the devices under test, each on a thread of its own.

#include <cmath>
#include <deque>
#include <thread>
#include "runtime/plan/dtype.h"
#include "tests/conformance/bench.h"

namespace lockstep::runtime {
namespace {

using plan::DType;
using plan::Reduction;

class Collectives : public testing::Test {
 protected:
  Collectives() {
    std::vector<Device*> devices;
    devices.reserve(ranks_);
    for (int rank = 0; rank < ranks_; ++rank)
      devices.push_back(&benches_.emplace_back(rank).device());
    group_ = LayoutUnderTest().Connect(devices, nullptr, Seconds(60)).value();
  }

  template <typename Body>
  void OnEachRank(const Body& body) {
    std::vector<std::jthread> threads;
    threads.reserve(ranks_);
    for (int rank = 0; rank < ranks_; ++rank)
      threads.emplace_back([&, rank] { body(rank, benches_[rank], group_->communicator(rank)); });
  }

  // Gathers rows, of each of which rank r has `pieces(r)` elements, and scatters their sum back.
  template <typename Pieces>
  void GatherAndScatter(int64_t rows, const Pieces& pieces) {
    Values whole;
    std::vector<Values> parts(ranks_);
    for (int64_t row = 0; row < rows; ++row) {
      for (int rank = 0; rank < ranks_; ++rank) {
        for (int i = 0; i < pieces(rank); ++i)
          parts[rank].push_back(whole.emplace_back(whole.size()));
      }
    }
    OnEachRank([&](int rank, Bench& bench, Communicator& link) {
      const int64_t bytes = 4 * std::ssize(whole);
      std::byte* own = bench.Put(parts[rank]);
      std::byte* all = bench.Allocate(bytes);
      ASSERT_OK(link.AllGather(plan::MeshAxis::Data,
                               {own, rows, int64_t{4} * pieces(rank), std::span(all, bytes)}));
      ASSERT_OK(link.Await(0));
      EXPECT_EQ(bench.Get(all, std::ssize(whole)), whole);
      ASSERT_OK(link.ReduceScatter(
          plan::MeshAxis::Data,
          {{all, bytes, DType::F32, Reduction::Sum}, rows, int64_t{4} * pieces(rank), own}));
      ASSERT_OK(link.Await(0));
      for (float& value : parts[rank]) value *= static_cast<float>(ranks_);
      EXPECT_EQ(bench.Get(own, std::ssize(parts[rank])), parts[rank]);
    });
  }

  void ReduceABucket() {
    const auto n = static_cast<float>(ranks_);
    OnEachRank([&](int rank, Bench& bench, Communicator& link) {
      const auto r = static_cast<float>(rank);
      const std::vector<ReducedBuffer> bucket = {
          {bench.Put({r, 1}), 8, DType::F32, Reduction::Sum},
          {nullptr, 0, DType::F32, Reduction::Sum},
          {bench.Put({r}, DType::I64), 8, DType::I64, Reduction::Max},
          {bench.Put({r + 2}, DType::F64), 8, DType::F64, Reduction::Min}};
      ASSERT_OK(link.AllReduce(plan::MeshAxis::Data, bucket));
      ASSERT_OK(link.Await(0));
      EXPECT_EQ(bench.Get(bucket[0].data, 2), Values({n * (n - 1) / 2, n}));
      EXPECT_EQ(bench.Get(bucket[2].data, 1, DType::I64), Values({n - 1}));
      EXPECT_EQ(bench.Get(bucket[3].data, 1, DType::F64), Values({2}));
    });
  }

  const int ranks_ = LayoutUnderTest().ranks();
  std::deque<Bench> benches_;
  std::unique_ptr<CommunicatorGroup> group_;
};

TEST_F(Collectives, ReduceABucketOfMixedKinds) { ReduceABucket(); }
TEST_F(Collectives, ANanSurvivesAMaximumAndAMinimum) {
  const auto last = static_cast<float>(ranks_ - 1);
  OnEachRank([&](int rank, Bench& bench, Communicator& link) {
    const auto r = static_cast<float>(rank);
    const Values own = {rank == 0 ? NAN : 1, r == last ? -NAN : 1, r - 1, -r - 1, -INFINITY};
    for (const DType dtype : {DType::F32, DType::F64}) {
      const std::vector<ReducedBuffer> bucket = {
          {bench.Put(own, dtype), 5 * ByteWidth(dtype), dtype, Reduction::Max},
          {bench.Put(own, dtype), 5 * ByteWidth(dtype), dtype, Reduction::Min}};
      ASSERT_OK(link.AllReduce(plan::MeshAxis::Data, bucket));
      ASSERT_OK(link.Await(0));
      using testing::IsNan;
      EXPECT_THAT(bench.Get(bucket[0].data, 5, dtype),
                  testing::ElementsAre(IsNan(), IsNan(), last - 1, -1, -INFINITY));
      EXPECT_THAT(bench.Get(bucket[1].data, 5, dtype),
                  testing::ElementsAre(IsNan(), IsNan(), -1, -last - 1, -INFINITY));
    }
  });
}
TEST_F(Collectives, GatherAndScatterEqualPieces) {
  GatherAndScatter(1, [](int) { return 5; });
}
TEST_F(Collectives, GatherAndScatterUnevenPieces) {
  GatherAndScatter(2, [](int rank) { return (3 + rank) % 4; });
}

TEST_F(Collectives, AnAbortStopsTheOthersUntilAReset) {
  if (ranks_ == 1) GTEST_SKIP() << "there are no others";
  ReduceABucket();
  OnEachRank([&](int rank, Bench& bench, Communicator& link) {
    if (rank == 0) return link.Abort();
    const ReducedBuffer buffer{bench.Allocate(4), 4, DType::F32, Reduction::Sum};
    absl::Status status = link.AllReduce(plan::MeshAxis::Data, {&buffer, 1});
    status.Update(bench.device().Synchronize());
    EXPECT_TRUE(absl::IsAborted(status)) << status;
  });
  group_->Reset();
  ReduceABucket();
}

}  // namespace

}  // namespace lockstep::runtime
