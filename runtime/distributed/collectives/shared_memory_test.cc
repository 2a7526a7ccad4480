#include "runtime/distributed/collectives/shared_memory.h"

#include <cmath>
#include <functional>
#include <thread>

#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {

using plan::DType;
using plan::Reduction;
using testing::ElementsAre;

void OnRanks(int ranks, const std::function<void(int, Communicator&)>& body) {
  SharedMemoryGroup group(ranks, /*spin=*/false);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] { body(rank, group.communicator(rank)); });
  }
}

template <typename T>
ReducedBuffer Part(std::vector<T>& values, DType dtype, Reduction reduction) {
  return {reinterpret_cast<std::byte*>(values.data()),
          static_cast<int64_t>(values.size() * sizeof(T)), dtype, reduction};
}

TEST(SharedMemory, SumsInRankOrderOnEveryRank) {
  const auto value = [](int rank, int i) { return std::sin(static_cast<float>(i * 7 + rank)); };
  for (const int count : {0, 5, 1024, 10'007}) {
    OnRanks(5, [&](int rank, Communicator& communicator) {
      std::vector<float> values(count);
      std::vector<float> expected(count);
      for (int i = 0; i < count; ++i) {
        values[i] = value(rank, i);
        for (int other = 0; other < 5; ++other) expected[i] += value(other, i);
      }
      ASSERT_OK(communicator.AllReduce({{Part(values, DType::F32, Reduction::Sum)}}));
      EXPECT_TRUE(values == expected);
    });
  }
}

TEST(SharedMemory, CombinesEachTypeInItsOwnWay) {
  OnRanks(3, [](int rank, Communicator& communicator) {
    std::vector<float> largest = {rank == 1 ? NAN : 1, static_cast<float>(-rank)};
    std::vector<int8_t> smallest = {static_cast<int8_t>(1 - rank)};
    std::vector<int64_t> product = {-2 - rank};
    std::vector<uint8_t> any = {0, static_cast<uint8_t>(rank == 2)};
    std::vector<uint16_t> halves = {static_cast<uint16_t>(rank == 0 ? 0x4380 : 0x3f80)};  // 256, 1
    ASSERT_OK(communicator.AllReduce(
        {{Part(largest, DType::F32, Reduction::Max), Part(smallest, DType::I8, Reduction::Min),
          Part(product, DType::I64, Reduction::Product), Part(any, DType::Bool, Reduction::Max),
          Part(halves, DType::BF16, Reduction::Sum)}}));
    EXPECT_THAT(largest, ElementsAre(testing::IsNan(), 0));
    EXPECT_THAT(smallest, ElementsAre(-1));
    EXPECT_THAT(product, ElementsAre(-24));
    EXPECT_THAT(any, ElementsAre(0, 1));
    EXPECT_THAT(halves, ElementsAre(0x4381));  // 258
  });
}

TEST(SharedMemory, GathersUnequalPieces) {
  OnRanks(3, [](int rank, Communicator& communicator) {
    const std::string own = std::array{"abAB", "", "cC"}[rank];
    std::string all(6, '?');
    ASSERT_OK(
        communicator.AllGather({reinterpret_cast<const std::byte*>(own.data()), 2,
                                std::ssize(own) / 2, std::as_writable_bytes(std::span(all))}));
    EXPECT_EQ(all, "abcABC");
  });
}

TEST(SharedMemory, TellsEveryRankOfAFailure) {
  OnRanks(4, [](int rank, Communicator& communicator) {
    EXPECT_ERROR(communicator.Agree(rank < 2 ? absl::OkStatus()
                                             : absl::UnknownError("rank " + std::to_string(rank))),
                 "rank 2");
    std::vector<float> values(rank == 3 ? 2 : 1);
    EXPECT_ERROR(communicator.AllReduce({{Part(values, DType::F32, Reduction::Sum)}}), "disagree");
    if (rank == 1) return communicator.Abort();
    EXPECT_TRUE(absl::IsAborted(communicator.Agree(absl::OkStatus())));
  });
}

}  // namespace
}  // namespace lockstep::runtime
