#include "runtime/distributed/collectives/host_group.h"

#include <cmath>
#include <functional>
#include <latch>
#include <numeric>
#include <thread>

#include "runtime/base/status.h"
#include "runtime/testing/communicators.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/jobs.h"

namespace lockstep::runtime {
namespace {

using plan::DType;
using plan::Reduction;
using testing::ElementsAre;
using Body = std::function<void(int rank, Communicator&)>;

constexpr plan::MeshAxis kData = plan::MeshAxis::Data;
constexpr plan::MeshAxis kTensor = plan::MeshAxis::Tensor;

void OnThreads(CommunicatorGroup& group, int first, int count, const Body& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    threads.emplace_back([&, rank] { body(first + rank, group.communicator(rank)); });
  }
}

// `ranks` says how many each process has. A process leaves the job once its ranks have returned.
std::vector<Traffic> OnRanks(const MeshShape& mesh, const std::vector<int>& ranks,
                             const Body& body) {
  return OnProcesses(static_cast<int>(ranks.size()), [&](Job& job) {
    const auto group = ConnectHosts({mesh, /*spin=*/false, &job, ranks}).value();
    OnThreads(*group, std::reduce(ranks.begin(), ranks.begin() + job.process()),
              ranks[job.process()], body);
    job.Leave(absl::UnknownError("its ranks have returned"));
  });
}

template <typename T>
ReducedBuffer Part(std::vector<T>& values, DType dtype, Reduction reduction = Reduction::Sum) {
  return {reinterpret_cast<std::byte*>(values.data()),
          static_cast<int64_t>(values.size() * sizeof(T)), dtype, reduction};
}

absl::Status Sum(Communicator& communicator, plan::MeshAxis axis, std::vector<float>& values) {
  LOCKSTEP_RETURN_IF_ERROR(communicator.AllReduce(axis, {{Part(values, DType::F32)}}));
  return communicator.Await(0);
}

TEST(HostGroup, ServesEveryMeshHoweverProcessesHoldItsRanks) {
  const std::vector<std::pair<MeshShape, std::vector<int>>> layouts = {
      {{}, {1}},
      {{.data = 2, .tensor = 3, .pipeline = 2}, {12}},
      {{.data = 2, .tensor = 2, .context = 2}, {3, 1, 4}},
      {{.tensor = 3, .pipeline = 3}, {2, 5, 2}},
      {{.context = 7}, {1, 1, 2, 1, 1, 1}},
      {{.data = 2, .pipeline = 2}, {1, 1, 1, 1}}};
  for (const auto& [mesh, ranks] : layouts) {
    OnRanks(mesh, ranks, [&](int rank, Communicator& communicator) {
      TestMemory memory;
      const RankUnderTest tested{communicator, {rank, mesh}, memory};
      for (int seed = 0; seed < 8; ++seed) CheckCollectives(tested, seed, seed < 6 ? 3 : 3000);
      CheckLanes(tested);
      ASSERT_OK(communicator.Agree(absl::OkStatus()));
    });
  }
}

TEST(HostGroup, SumsInRankOrderOnEveryRank) {
  const auto value = [](int rank, int i) { return std::sin(static_cast<float>(i * 7 + rank)); };
  for (const int count : {0, 5, 1024, 10'007}) {
    OnRanks({.data = 5}, {5}, [&](int rank, Communicator& communicator) {
      std::vector<float> values(count);
      std::vector<float> expected(count);
      for (int i = 0; i < count; ++i) {
        values[i] = value(rank, i);
        for (int other = 0; other < 5; ++other) expected[i] += value(other, i);
      }
      ASSERT_OK(Sum(communicator, kData, values));
      EXPECT_TRUE(values == expected);
    });
  }
}

TEST(HostGroup, CombinesEachTypeInItsOwnWay) {
  OnRanks({.data = 3}, {3}, [](int rank, Communicator& communicator) {
    std::vector<float> largest = {rank == 1 ? NAN : 1, static_cast<float>(-rank)};
    std::vector<int8_t> smallest = {static_cast<int8_t>(1 - rank)};
    std::vector<int64_t> product = {-2 - rank};
    std::vector<uint8_t> any = {0, static_cast<uint8_t>(rank == 2)};
    std::vector<uint16_t> halves = {static_cast<uint16_t>(rank == 0 ? 0x4380 : 0x3f80)};  // 256, 1
    ASSERT_OK(communicator.AllReduce(
        kData,
        {{Part(largest, DType::F32, Reduction::Max), Part(smallest, DType::I8, Reduction::Min),
          Part(product, DType::I64, Reduction::Product), Part(any, DType::Bool, Reduction::Max),
          Part(halves, DType::BF16)}}));
    EXPECT_THAT(largest, ElementsAre(testing::IsNan(), 0));
    EXPECT_THAT(smallest, ElementsAre(-1));
    EXPECT_THAT(product, ElementsAre(-24));
    EXPECT_THAT(any, ElementsAre(0, 1));
    EXPECT_THAT(halves, ElementsAre(0x4381));  // 258
  });
}

struct Tensors {
  std::vector<int8_t> bytes;
  std::vector<float> floats;
  std::vector<float> empty;
  std::vector<uint16_t> halves;
  std::vector<double> doubles;

  bool operator==(const Tensors&) const = default;
};

std::vector<Tensors> ReduceOn(const std::vector<int>& ranks, int count) {
  std::vector<Tensors> results(5);
  OnRanks({.data = 5}, ranks, [&](int rank, Communicator& communicator) {
    Tensors& own = results[rank];
    for (int i = 0; i < count; ++i) {
      const double value = std::sin(i * 7 + rank);
      own.bytes.push_back(static_cast<int8_t>(100 * value));
      own.floats.push_back(static_cast<float>(value));
      own.halves.push_back(static_cast<uint16_t>(0x3f80 + 500 * value));
      own.doubles.push_back(value);
    }
    ASSERT_OK(communicator.AllReduce(
        kData, {{Part(own.bytes, DType::I8, Reduction::Max), Part(own.floats, DType::F32),
                 Part(own.empty, DType::F32), Part(own.halves, DType::BF16),
                 Part(own.doubles, DType::F64, Reduction::Product)}}));
    ASSERT_OK(communicator.Await(0));
  });
  return results;
}

TEST(HostGroup, ProcessesReduceToTheBitsOfThreads) {
  for (const int count : {0, 3, 1201, 200'003}) {
    const std::vector<Tensors> expected = ReduceOn({5}, count);
    for (const std::vector<int>& ranks : {std::vector{2, 3}, {1, 3, 1}, {1, 1, 1, 1, 1}}) {
      EXPECT_TRUE(ReduceOn(ranks, count) == expected) << count << " on " << ranks.size();
    }
  }
}

// The most that any process sends for an allreduce of that many floats and a Commit.
Traffic TrafficOfAStep(int processes, int count) {
  Traffic most;
  for (const Traffic sent :
       OnRanks({.data = processes}, std::vector(processes, 1), [&](int, Communicator& link) {
         std::vector<float> values(count, 1);
         ASSERT_OK(Sum(link, kData, values));
         EXPECT_EQ(values, std::vector<float>(count, processes));
         ASSERT_OK(link.Agree(absl::OkStatus()));
       })) {
    most = {std::max(most.messages, sent.messages), std::max(most.bytes, sent.bytes)};
  }
  return most;
}

TEST(HostGroup, TrafficStaysLevelFrom2To32Processes) {
  for (const auto [processes, rounds] : {std::pair(2, 1), {8, 3}, {32, 5}}) {
    for (const int count : {1024, 100'000}) {
      EXPECT_LT(TrafficOfAStep(processes, count).bytes, 2 * count * sizeof(float)) << processes;
    }
    EXPECT_LE(TrafficOfAStep(processes, 2).messages, 3 * rounds);
  }
}

TEST(HostGroup, ACollectiveAcrossProcessesRunsWhileTheRankDoesSomethingElse) {
  std::latch started(1);
  std::latch finished(1);
  OnRanks({.data = 2}, {1, 1}, [&](int rank, Communicator& communicator) {
    EXPECT_TRUE(communicator.overlaps());
    std::vector<float> values(100'000, 1);
    if (rank == 1) started.wait();
    ASSERT_OK(communicator.AllReduce(kData, {{Part(values, DType::F32)}}));
    if (rank == 0) {
      started.count_down();
      finished.wait();
    }
    ASSERT_OK(communicator.Await(0));
    if (rank == 1) finished.count_down();
    EXPECT_EQ(values.back(), 2);
  });
}

TEST(HostGroup, CollectivesThatShareABufferKeepTheirOrder) {
  for (const std::vector<int>& ranks : {std::vector{2, 2}, {1, 1, 1, 1}}) {
    OnRanks({.data = 2, .tensor = 2}, ranks, [](int rank, Communicator& communicator) {
      std::vector<float> values(1000, static_cast<float>(rank));
      ASSERT_OK(communicator.AllReduce(kData, {{Part(values, DType::F32, Reduction::Product)}}));
      ASSERT_OK(Sum(communicator, kTensor, values));
      EXPECT_THAT(values, testing::Each(0 * 2 + 1 * 3));
    });
  }
}

TEST(HostGroup, LetsNoRankCommitIfOneFailed) {
  OnRanks({.data = 2, .pipeline = 2}, {1, 3}, [](int rank, Communicator& communicator) {
    ASSERT_OK(communicator.Agree(absl::OkStatus()));
    const absl::Status own = rank < 2 ? absl::OkStatus() : Invalid("rank ", rank);
    EXPECT_EQ(ErrorOf(communicator.Agree(own)), rank == 0 ? "another process failed" : "rank 2");
  });
}

// The slower process may hear of the other's failure before it sees the cause.
TEST(HostGroup, NoticesUnequalSizes) {
  for (const std::vector<int>& ranks : {std::vector{2}, {1, 1}}) {
    std::array<std::string, 2> errors;
    OnRanks({.data = 2}, ranks, [&](int rank, Communicator& communicator) {
      std::vector<float> values(2 * rank + 2);
      errors[rank] = ErrorOf(Sum(communicator, kData, values));
      EXPECT_NE(errors[rank], "no error");
    });
    EXPECT_THAT(errors[0] + errors[1], testing::HasSubstr("disagree about the size"));
  }
}

// Rank 0 aborts, and each other one waits in a different way for something that never comes.
void AbortWhileOthersWait(int rank, Communicator& link) {
  std::vector<float> values(1000);
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(values));
  absl::Status status = AnotherRankFailed();
  if (rank == 1) status = Sum(link, kTensor, values);
  if (rank == 2) status = link.Receive({0, 1}, bytes);
  if (rank == 3) status = link.Agree(absl::OkStatus());
  if (rank == 4) status = link.Send({2, 0}, bytes);
  if (rank == 4 && status.ok()) status = link.FinishSend({2, 0});
  if (rank == 5) status = Sum(link, kTensor, values);
  EXPECT_TRUE(absl::IsAborted(status)) << rank << ": " << status;
  link.Abort();
}

constexpr MeshShape kThreeStages{.tensor = 2, .pipeline = 3};

TEST(HostGroup, AnAbortEndsEveryWaitUntilAReset) {
  const auto group = ConnectHosts({kThreeStages}).value();
  for (int seed = 0; seed < 10; ++seed) {
    OnThreads(*group, 0, 6, AbortWhileOthersWait);
    group->Reset();
    OnThreads(*group, 0, 6, [&](int rank, Communicator& communicator) {
      TestMemory memory;
      CheckCollectives({communicator, {rank, kThreeStages}, memory}, seed);
      CheckLanes({communicator, {rank, kThreeStages}, memory});
    });
  }
}

TEST(HostGroup, AnAbortEndsTheWaitsOfOtherProcesses) {
  for (const std::vector<int>& ranks : {std::vector{1, 1, 1, 1, 1, 1}, {1, 4, 1}, {3, 3}}) {
    OnRanks(kThreeStages, ranks, AbortWhileOthersWait);
  }
}

// Each rank overwrites its buffer as soon as it may, which another would see if it still read it.
TEST(HostGroup, NoRankReadsTheBufferOfOneThatHasFailed) {
  for (int round = 0; round < 20; ++round) {
    std::latch running(4);
    OnRanks({.tensor = 2, .pipeline = 3}, {6}, [&](int rank, Communicator& link) {
      if (rank >= 4) {
        running.wait();
        return link.Abort();
      }
      constexpr int64_t kBytes = 1 << 17;
      const std::vector<std::byte> ones(2 * kBytes, std::byte{1});
      std::vector<std::byte> own(kBytes, std::byte{1});
      std::vector<std::byte> all = ones;
      running.count_down();
      for (absl::Status status; status.ok();) {
        status = link.AllGather(kTensor, {own.data(), 1, kBytes, all});
        status.Update(rank < 2 ? link.Send({0, 1}, own)
                               : link.Receive({0, 1}, std::span(all).first(kBytes)));
        if (rank < 2 && status.ok()) status = link.FinishSend({0, 1});
        EXPECT_TRUE(all == ones);
      }
      link.Abort();
      std::ranges::fill(own, std::byte{0});
    });
  }
}

}  // namespace
}  // namespace lockstep::runtime
