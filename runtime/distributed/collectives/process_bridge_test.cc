#include "runtime/distributed/collectives/process_bridge.h"

#include <cmath>
#include <numeric>
#include <thread>

#include "runtime/distributed/collectives/shared_memory.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/jobs.h"

namespace lockstep::runtime {
namespace {

using plan::DType;
using plan::Reduction;

// `ranks` says how many each process has. A process leaves with the first error of its ranks.
void OnRanks(const std::vector<int>& ranks,
             const std::function<absl::Status(int, Communicator&)>& body) {
  OnProcesses(static_cast<int>(ranks.size()), [&](Job& job) {
    const int count = ranks[job.process()];
    const int first = std::reduce(ranks.begin(), ranks.begin() + job.process());
    SharedMemoryGroup group(
        count, /*spin=*/false,
        ranks.size() > 1 ? std::make_unique<ProcessBridge>(job, ranks) : nullptr);
    std::vector<absl::Status> results(count);
    {
      std::vector<std::jthread> threads;
      threads.reserve(count);
      for (int rank = 0; rank < count; ++rank) {
        threads.emplace_back(
            [&, rank] { results[rank] = body(first + rank, group.communicator(rank)); });
      }
    }
    for (const absl::Status& result : results) {
      if (!result.ok()) job.Leave(result);
    }
  });
}

template <typename T>
ReducedBuffer Part(std::vector<T>& values, DType dtype, Reduction reduction) {
  return {reinterpret_cast<std::byte*>(values.data()),
          static_cast<int64_t>(values.size() * sizeof(T)), dtype, reduction};
}

TEST(ProcessBridge, ReduceScatterGivesEachRankItsOwnColumns) {
  // Rank r takes r columns, so the first takes none.
  for (const std::vector<int>& ranks : std::vector<std::vector<int>>{{4}, {1, 3}, {2, 1, 1}}) {
    OnRanks(ranks, [](int rank, Communicator& communicator) {
      std::vector<float> from(12);
      std::iota(from.begin(), from.end(), static_cast<float>(100 * rank));
      std::vector<float> to(2 * rank);
      const absl::Status status =
          communicator.ReduceScatter({Part(from, DType::F32, Reduction::Sum), 2, 4 * rank,
                                      reinterpret_cast<std::byte*>(to.data())});
      EXPECT_TRUE(status.ok()) << status;
      for (int i = 0; i < 2 * rank; ++i) {
        const int place = i / rank * 6 + rank * (rank - 1) / 2 + i % rank;
        EXPECT_EQ(to[i], 600 + 4 * place);
      }
      return status;
    });
  }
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
  std::vector<Tensors> results(std::reduce(ranks.begin(), ranks.end()));
  OnRanks(ranks, [&](int rank, Communicator& communicator) {
    Tensors& own = results[rank];
    for (int i = 0; i < count; ++i) {
      const double value = std::sin(i * 7 + rank);
      own.bytes.push_back(static_cast<int8_t>(100 * value));
      own.floats.push_back(static_cast<float>(value));
      own.halves.push_back(static_cast<uint16_t>(0x3f80 + 500 * value));
      own.doubles.push_back(value);
    }
    const absl::Status status = communicator.AllReduce(
        {{Part(own.bytes, DType::I8, Reduction::Max), Part(own.floats, DType::F32, Reduction::Sum),
          Part(own.empty, DType::F32, Reduction::Sum),
          Part(own.halves, DType::BF16, Reduction::Sum),
          Part(own.doubles, DType::F64, Reduction::Product)}});
    EXPECT_EQ(ErrorOf(status), "no error");
    return status;
  });
  return results;
}

TEST(ProcessBridge, ReducesToTheBitsOfThreads) {
  for (const int count : {0, 3, 1201, 200'003}) {
    const std::vector<Tensors> expected = ReduceOn({5}, count);
    for (const std::vector<int>& ranks : {std::vector{2, 3}, {1, 3, 1}, {1, 1, 1, 1, 1}}) {
      EXPECT_TRUE(ReduceOn(ranks, count) == expected) << count << " on " << ranks.size();
    }
  }
}

TEST(ProcessBridge, GathersUnequalPieces) {
  OnRanks({2, 1, 2}, [](int rank, Communicator& communicator) {
    const std::string own = std::array{"abAB", "cC", "", "", "dD"}[rank];
    std::string all(8, '?');
    const absl::Status status =
        communicator.AllGather({reinterpret_cast<const std::byte*>(own.data()), 2,
                                std::ssize(own) / 2, std::as_writable_bytes(std::span(all))});
    EXPECT_EQ(all, "abcdABCD");
    return status;
  });
}

TEST(ProcessBridge, LetsNoRankCommitIfOneFailed) {
  OnRanks({2, 2}, [](int rank, Communicator& communicator) {
    EXPECT_TRUE(communicator.Agree(absl::OkStatus()).ok());
    const absl::Status status =
        communicator.Agree(rank == 3 ? absl::UnknownError("bad label") : absl::OkStatus());
    EXPECT_EQ(ErrorOf(status), rank < 2 ? "another process failed" : "bad label");
    return status;
  });
}

// The slower rank may hear of the other's failure before it sees the cause.
TEST(ProcessBridge, NoticesUnequalSizes) {
  std::vector<absl::Status> statuses(2);
  OnRanks({1, 1}, [&](int rank, Communicator& communicator) {
    std::vector<double> values(rank + 1);
    statuses[rank] = communicator.AllReduce({{Part(values, DType::F64, Reduction::Sum)}});
    EXPECT_FALSE(statuses[rank].ok());
    return statuses[rank];
  });
  EXPECT_THAT(statuses[0].ToString() + statuses[1].ToString(),
              testing::HasSubstr("disagree about the size"));
}

}  // namespace
}  // namespace lockstep::runtime
