// Trains a plan as two NCCL ranks that share the first GPU, on a machine that has no launcher.
//
//     two-ranks PLAN WEIGHTS DATA OUT
//
// NCCL refuses two ranks on one GPU unless they seem to be on two machines, so each process gets a
// host id of its own.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <array>
#include <cstdlib>
#include <deque>
#include "runtime/train/run.h"

namespace lockstep::runtime {
namespace {

// To the other of two processes. Transfers go through a stream, and letters through datagrams. The
// hosts of two GPUs use their channels in turn and in the same order, so one stream serves all.
class Sockets final : public Transport {
 public:
  Sockets(int process, int stream, int letters)
      : process_(process), stream_(stream), letters_(letters) {}

  [[nodiscard]] int process() const override { return process_; }
  [[nodiscard]] int processes() const override { return 2; }

  std::unique_ptr<Request> Send(int, int, std::span<const std::byte> bytes) override {
    if (!bytes.empty()) outgoing_.push_back(bytes);
    return std::make_unique<AllTransfers>(*this);
  }
  std::unique_ptr<Request> Receive(int, int, std::span<std::byte> bytes) override {
    if (!bytes.empty()) incoming_.push_back(bytes);
    return std::make_unique<AllTransfers>(*this);
  }

  void Post(int, std::string letter) override { send(letters_, letter.data(), letter.size(), 0); }
  std::optional<Letter> Collect() override {
    std::array<char, kMaxLetterBytes> bytes{};
    const ssize_t size = recv(letters_, bytes.data(), bytes.size(), 0);
    if (size <= 0) return std::nullopt;
    return Letter{1 - process_, std::string(bytes.data(), size)};
  }
  bool AllPosted() override { return true; }
  absl::Status Close() override { return absl::OkStatus(); }

 private:
  struct AllTransfers final : Request {
    explicit AllTransfers(Sockets& sockets) : sockets(sockets) {}

    absl::StatusOr<bool> Test() override {
      sockets.Advance(sockets.outgoing_, send);
      sockets.Advance(sockets.incoming_, recv);
      return sockets.outgoing_.empty() && sockets.incoming_.empty();
    }

    Sockets& sockets;
  };

  template <typename Bytes, typename Move>
  void Advance(std::deque<Bytes>& queue, const Move& move) {
    while (!queue.empty()) {
      const ssize_t moved = move(stream_, queue.front().data(), queue.front().size(), 0);
      if (moved <= 0) return;
      queue.front() = queue.front().subspan(moved);
      if (queue.front().empty()) queue.pop_front();
    }
  }

  const int process_, stream_, letters_;
  std::deque<std::span<const std::byte>> outgoing_;
  std::deque<std::span<std::byte>> incoming_;
};

int TrainAsTwo(const RunOptions& options) {
  std::array<int, 2> streams{};
  std::array<int, 2> letters{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, streams.data()) != 0 ||
      socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, letters.data()) != 0)
    return 1;
  const pid_t child = fork();
  if (child < 0) return 1;
  const int process = child == 0 ? 1 : 0;
  for (const auto& [name, value] : {std::pair("NCCL_HOSTID", process == 0 ? "first" : "second"),
                                    {"NCCL_NET", "Socket"},
                                    {"NCCL_P2P_DISABLE", "1"},
                                    {"NCCL_SHM_DISABLE", "1"},
                                    {"NCCL_SOCKET_IFNAME", "lo"}})
    setenv(name, value, 1);
  const absl::Status trained = Run(options, [&](Seconds timeout) {
    return std::make_unique<Job>(
        std::make_unique<Sockets>(process, streams[process], letters[process]), timeout);
  });
  int other = 0;
  if (child > 0) waitpid(child, &other, 0);
  return trained.ok() && other == 0 ? 0 : 1;
}

}  // namespace
}  // namespace lockstep::runtime

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  return lockstep::runtime::TrainAsTwo({.plan = argv[1],
                                        .data = argv[3],
                                        .out = argv[4],
                                        .weights = {argv[2]},
                                        .devices = "cuda:0",
                                        .timeout_seconds = 30});
}
