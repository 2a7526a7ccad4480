#include "runtime/testing/jobs.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

namespace lockstep::runtime {
namespace {

struct Network {
  std::mutex mutex;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> transfers;  // by from and to
  std::map<int, std::deque<Letter>> letters;                                    // by to
};

// Expects at most one Receive from each process at a time, as a Job makes them.
class FakeTransport final : public Transport {
 public:
  FakeTransport(Network& network, int process, int processes)
      : network_(network), process_(process), processes_(processes) {}

  [[nodiscard]] int process() const override { return process_; }
  [[nodiscard]] int processes() const override { return processes_; }

  absl::Status Send(int to, std::span<const std::byte> bytes) override {
    const std::scoped_lock lock(network_.mutex);
    network_.transfers[{process_, to}].emplace_back(bytes.begin(), bytes.end());
    return absl::OkStatus();
  }

  absl::Status Receive(int from, std::span<std::byte> bytes) override {
    receiving_[from] = bytes;
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<int>> Progress() override {
    const std::scoped_lock lock(network_.mutex);
    std::vector<int> waiting;
    for (const auto& [from, bytes] : std::exchange(receiving_, {})) {
      auto& queue = network_.transfers[{from, process_}];
      if (queue.empty()) {
        receiving_[from] = bytes;
        waiting.push_back(from);
        continue;
      }
      if (queue.front().size() != bytes.size()) return SizesDiffer();
      std::ranges::copy(queue.front(), bytes.begin());
      queue.pop_front();
    }
    return waiting;
  }

  void Post(int to, std::string letter) override {
    const std::scoped_lock lock(network_.mutex);
    network_.letters[to].push_back({process_, std::move(letter)});
  }

  std::optional<Letter> Collect() override {
    const std::scoped_lock lock(network_.mutex);
    std::deque<Letter>& queue = network_.letters[process_];
    if (queue.empty()) return std::nullopt;
    Letter letter = std::move(queue.front());
    queue.pop_front();
    return letter;
  }

  bool AllPosted() override { return true; }
  absl::Status Close() override { return absl::OkStatus(); }

 private:
  Network& network_;
  const int process_;
  const int processes_;
  std::map<int, std::span<std::byte>> receiving_;
};

}  // namespace

void OnProcesses(int processes, const std::function<void(Job&)>& body, Seconds timeout) {
  Network network;
  std::vector<std::jthread> threads;
  threads.reserve(processes);
  for (int process = 0; process < processes; ++process) {
    threads.emplace_back([&, process] {
      Job job(std::make_unique<FakeTransport>(network, process, processes), timeout);
      body(job);
    });
  }
}

}  // namespace lockstep::runtime
