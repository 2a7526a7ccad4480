// Two processes as NCCL's ranks, on the same GPU. NCCL refuses that unless they seem to be on two
// machines, so each is given a host id of its own, and they talk through a socket.

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <array>
#include <cstdlib>
#include "runtime/backends/cuda/backend.h"
#include "tests/conformance/bench.h"

namespace lockstep::runtime {
namespace {

using plan::MeshAxis;

constexpr const char* kRankVariable = "LOCKSTEP_CONFORMANCE_RANK";

// What NCCL's group needs of the hosts. The other process is at the far end of standard input.
class Hosts final : public CommunicatorGroup, Communicator {
 public:
  explicit Hosts(int rank) : rank_(rank) {}

  Communicator& communicator(int) override { return *this; }
  void Reset() override {}
  void Abort() override { shutdown(STDIN_FILENO, SHUT_RDWR); }
  absl::Status Agree(const absl::Status& own) override { return own; }
  absl::Status AllReduce(MeshAxis, std::span<const ReducedBuffer>) override { return Unused(); }
  absl::Status ReduceScatter(MeshAxis, const ScatteredBuffer&) override { return Unused(); }
  absl::Status Halo(MeshAxis, const HaloBuffer&) override { return Unused(); }
  absl::Status AllToAll(MeshAxis, const AllToAllBuffer&) override { return Unused(); }
  absl::Status Send(Lane, std::span<const std::byte>) override { return Unused(); }
  absl::Status FinishSend(Lane) override { return Unused(); }
  absl::Status Receive(Lane, std::span<std::byte>) override { return Unused(); }

  absl::Status AllGather(MeshAxis, const GatheredBuffer& buffer) override {
    std::copy_n(buffer.from, buffer.piece, &buffer.to[rank_ * buffer.piece]);
    const bool passed =
        send(STDIN_FILENO, buffer.from, buffer.piece, MSG_NOSIGNAL) == buffer.piece &&
        recv(STDIN_FILENO, &buffer.to[(1 - rank_) * buffer.piece], buffer.piece, MSG_WAITALL) ==
            buffer.piece;
    return passed ? absl::OkStatus() : absl::AbortedError("the other process is gone");
  }

 private:
  static absl::Status Unused() { return absl::UnimplementedError("that is NCCL's"); }

  int rank_;
};

void TakePart(int rank) {
  Bench bench;
  const std::array devices = {&bench.device()};
  const auto group =
      ConnectCudaDevices(devices, std::make_unique<Hosts>(rank), {rank, {.data = 2}, Seconds(30)});
  ASSERT_OK(group);
  Communicator& link = (*group)->communicator(0);
  const ReducedBuffer sum{bench.Put({1, rank == 0 ? 2.0F : 5.0F, 3}), 12, plan::DType::F32,
                          plan::Reduction::Sum};
  std::byte* own = bench.Allocate(8);
  std::byte* all = bench.Allocate(12);
  const int64_t piece = rank == 0 ? 8 : 4;
  ASSERT_OK(link.AllReduce(plan::MeshAxis::Data, {&sum, 1}));
  ASSERT_OK(link.ReduceScatter(plan::MeshAxis::Data, {sum, 1, piece, own}));
  ASSERT_OK(link.AllGather(plan::MeshAxis::Data, {own, 1, piece, std::span(all, 12)}));
  ASSERT_OK(link.Await(0));
  EXPECT_EQ(bench.Get(all, 3), Values({4, 14, 12}));
}

pid_t Start(int rank, int socket) {
  std::vector<std::string> settings = {std::string(kRankVariable) + "=" + std::to_string(rank),
                                       "NCCL_HOSTID=host" + std::to_string(rank),
                                       "NCCL_NET=Socket",
                                       "NCCL_P2P_DISABLE=1",
                                       "NCCL_SHM_DISABLE=1",
                                       "NCCL_SOCKET_IFNAME=lo"};
  for (char** entry = environ; *entry != nullptr; ++entry) settings.emplace_back(*entry);
  std::vector<char*> environment;
  environment.reserve(settings.size() + 1);
  for (std::string& setting : settings) environment.push_back(setting.data());
  environment.push_back(nullptr);
  std::array<std::string, 3> words = {"/proc/self/exe", "--gtest_filter=TwoProcesses.*",
                                      "--gtest_brief=1"};
  const std::array<char*, 4> command = {words[0].data(), words[1].data(), words[2].data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
  pid_t child = 0;
  EXPECT_EQ(posix_spawn(&child, command[0], &actions, nullptr, command.data(), environment.data()),
            0);
  posix_spawn_file_actions_destroy(&actions);
  close(socket);
  return child;
}

TEST(TwoProcesses, ShareOneGpu) {
  if (!OnGpu()) GTEST_SKIP() << "it is about NCCL";
  if (const char* rank = std::getenv(kRankVariable)) return TakePart(*rank - '0');
  std::array<int, 2> sockets{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()), 0);
  for (const pid_t child : {Start(0, sockets[0]), Start(1, sockets[1])}) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

}  // namespace

}  // namespace lockstep::runtime
