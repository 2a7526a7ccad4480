// The communicators over a real MPI library. test_collectives.py starts it as four processes.

#include <numeric>
#include <thread>

#include "runtime/distributed/collectives/host_group.h"
#include "runtime/distributed/job/join.h"
#include "runtime/testing/communicators.h"
#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {

void Check(Job& job, const MeshShape& mesh, const std::vector<int>& ranks) {
  const auto group = ConnectHosts({mesh, /*spin=*/false, &job, ranks}).value();
  const int first = std::reduce(ranks.begin(), ranks.begin() + job.process());
  std::vector<std::jthread> threads;
  threads.reserve(ranks[job.process()]);
  for (int i = 0; i < ranks[job.process()]; ++i) {
    threads.emplace_back([&, i] {
      TestMemory memory;
      const RankUnderTest rank{group->communicator(i), {first + i, mesh}, memory};
      // The wide ones go through MPI's own collectives.
      for (int seed = 0; seed < 4; ++seed) CheckCollectives(rank, seed, seed == 0 ? 3 : 5000);
      CheckLanes(rank, 50'000);
      ASSERT_OK(rank.communicator.Agree(absl::OkStatus()));
    });
  }
}

TEST(Mpi, ServesMeshesWhoseGroupsSpanAllOrSomeOfTheProcesses) {
  constexpr Seconds kTimeout(30);
  const std::unique_ptr<Job> job = JoinJob(kTimeout).value();
  ASSERT_EQ(job->processes(), 4);
  Check(*job, {.data = 4}, {1, 1, 1, 1});
  Check(*job, {.data = 3, .tensor = 2}, {2, 1, 1, 2});
  Check(*job, {.context = 3, .pipeline = 2}, {1, 1, 2, 2});
  ASSERT_OK(CloseJob(*job, kTimeout));
}

}  // namespace
}  // namespace lockstep::runtime
