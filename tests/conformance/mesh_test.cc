// The devices under test as the ranks of a mesh, each on a thread of its own.

#include <deque>
#include <numeric>
#include <thread>

#include "runtime/backends/cuda/backend.h"
#include "runtime/distributed/collectives/host_group.h"
#include "runtime/testing/communicators.h"
#include "runtime/testing/jobs.h"
#include "tests/conformance/bench.h"

namespace lockstep::runtime {
namespace {

using plan::MeshAxis;

class BenchMemory final : public TestMemory {
 public:
  explicit BenchMemory(int rank) : bench(rank) {}

  std::byte* Put(const Values& values) override { return bench.Put(values); }
  Values Get(const std::byte* from, int64_t count) override { return bench.Get(from, count); }

  Bench bench;
};

using Body = std::function<void(const RankUnderTest&, Bench&)>;

int Devices() { return LayoutUnderTest().ranks(); }

// `ranks` says how many each process has, but the processes are threads too. Every rank runs each
// of the `steps`, and the group is reset between them.
void OnMesh(const MeshShape& mesh, const std::vector<int>& ranks, const std::vector<Body>& steps) {
  OnProcesses(static_cast<int>(ranks.size()), [&](Job& job) {
    const int first = std::reduce(ranks.begin(), ranks.begin() + job.process());
    const int count = ranks[job.process()];
    std::deque<BenchMemory> memories;
    std::vector<Device*> devices(count);
    for (int i = 0; i < count; ++i) devices[i] = &memories.emplace_back(first + i).bench.device();
    auto group = ConnectHosts({mesh, /*spin=*/false, &job, ranks}).value();
    if (OnGpu()) {
      group = ConnectCudaDevices(devices, std::move(group), {first, mesh, Seconds(60)}).value();
    }
    for (const Body& step : steps) {
      if (&step != steps.data()) group->Reset();
      std::vector<std::jthread> threads;
      threads.reserve(count);
      for (int i = 0; i < count; ++i) {
        threads.emplace_back([&, i] {
          step({group->communicator(i), {first + i, mesh}, memories[i]}, memories[i].bench);
        });
      }
    }
  });
}

void CheckAll(const RankUnderTest& rank, Bench& bench) {
  CheckLanes(rank);
  for (int seed = 0; seed < 4; ++seed) CheckCollectives(rank, seed);
  ASSERT_OK(bench.device().Synchronize());
  ASSERT_OK(rank.communicator.Agree(absl::OkStatus()));
}

TEST(Mesh, HasAllDevicesAlongOneAxis) {
  OnMesh({.context = Devices()}, {Devices()}, {CheckAll});
  OnMesh({.pipeline = Devices()}, {Devices()}, {CheckAll});
}

TEST(Mesh, HasGroupsWithinAndAcrossProcesses) {
  if (Devices() != 4) GTEST_SKIP() << "it takes four devices";
  for (const std::vector<int>& ranks : {std::vector{4}, {3, 1}}) {
    OnMesh({.data = 2, .tensor = 2}, ranks, {CheckAll});
    OnMesh({.tensor = 2, .pipeline = 2}, ranks, {CheckAll});
  }
}

// On GPUs each collective takes two rounds, the second with a single row.
TEST(Mesh, MovesMoreRowsThanFitTheScratchBuffer) {
  if (Devices() != 4) GTEST_SKIP() << "it takes four devices";
  const auto step = [](const RankUnderTest& rank, Bench& bench) {
    constexpr int64_t kRows = 3;
    constexpr int64_t kShare = 800'000;
    constexpr int64_t kPiece = 4 * kShare;
    ASSERT_OK(rank.communicator.Prepare({}));
    if (rank.place.Along(MeshAxis::Data).rank != 0) return;
    const Values whole = RandomValues(kRows * 2 * kShare);
    Values twice = whole;
    for (float& value : twice) value *= 2;
    std::byte* own = bench.Allocate(kRows * kPiece);
    std::byte* gathered = bench.Allocate(kRows * 2 * kPiece);
    std::byte* window = bench.Allocate(kRows * 2 * kPiece);
    const ReducedBuffer from{bench.Put(whole), kRows * 2 * kPiece, plan::DType::F32,
                             plan::Reduction::Sum};
    Communicator& link = rank.communicator;
    ASSERT_OK(link.ReduceScatter(MeshAxis::Tensor, {from, kRows, kPiece, own, 4}));
    ASSERT_OK(
        link.AllGather(MeshAxis::Tensor, {own, kRows, kPiece, std::span(gathered, from.bytes), 4}));
    ASSERT_OK(link.Halo(MeshAxis::Tensor, {own, window, kRows, 2 * kShare, 4, 0, 0, 2 * kShare}));
    ASSERT_OK(link.Await(0));
    EXPECT_TRUE(bench.Get(gathered, std::ssize(whole)) == twice);
    EXPECT_TRUE(bench.Get(window, std::ssize(whole)) == twice);
  };
  OnMesh({.data = 2, .tensor = 2}, {4}, {step});
}

// The stand-ins for GPUs refuse to map memory beside a kernel whose counterpart is not launched.
TEST(Mesh, MapsMemoryWhileASendIsUnfinishedAndOtherGroupsLaunch) {
  if (Devices() != 4) GTEST_SKIP() << "it takes four devices";
  const auto step = [](const RankUnderTest& rank, Bench& bench) {
    constexpr Lane kLane{0, 1};
    Communicator& link = rank.communicator;
    ASSERT_OK(link.Prepare({&kLane, 1}));
    const bool sends = rank.place.Along(MeshAxis::Pipeline).rank == 0;
    const ReducedBuffer buffer{bench.Put({1}), 4, plan::DType::F32, plan::Reduction::Sum};
    if (sends) ASSERT_OK(link.Send(kLane, {buffer.data, 4}));
    for (int i = 0; i < 8; ++i) {
      if (sends) bench.Allocate(int64_t{4} << 20);
      if (!sends) ASSERT_OK(link.AllReduce(MeshAxis::Tensor, {&buffer, 1}));
    }
    ASSERT_OK(link.Await(0));
    ASSERT_OK(link.Agree(absl::OkStatus()));
    ASSERT_OK(sends ? link.FinishSend(kLane) : link.Receive(kLane, {buffer.data, 4}));
    EXPECT_EQ(bench.Get(buffer.data, 1), Values({1}));
  };
  OnMesh({.tensor = 2, .pipeline = 2}, {4}, {step});
}

TEST(Mesh, AnAbortEndsSendsAndReceivesUntilAReset) {
  if (Devices() < 3) GTEST_SKIP() << "it takes three devices";
  const auto fail = [](const RankUnderTest& rank, Bench& bench) {
    CheckLanes(rank);
    ASSERT_OK(rank.communicator.Agree(absl::OkStatus()));
    const int stage = rank.place.rank;
    const std::span<std::byte> bytes(bench.Allocate(4), 4);
    absl::Status status = AnotherRankFailed();
    if (stage == 1) status = rank.communicator.Send({1, 0}, bytes);
    if (stage == 1 && status.ok()) status = rank.communicator.FinishSend({1, 0});
    if (stage == 2) status = rank.communicator.Receive({0, 2}, bytes);
    EXPECT_TRUE(absl::IsAborted(status)) << status;
    rank.communicator.Abort();
  };
  OnMesh({.pipeline = 3}, {3}, {fail, CheckAll});
}

}  // namespace
}  // namespace lockstep::runtime
