#include "runtime/testing/jobs.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

namespace lockstep::runtime {
namespace {

struct Message {
  std::optional<std::vector<std::byte>> sent;
  bool wanted = false;
};

// The messages from one process to another on one channel.
struct Route {
  std::deque<Message> messages;
  size_t sends = 0;
  size_t receives = 0;

  Message& Next(size_t& count) {
    if (count == messages.size()) messages.emplace_back();
    return messages[count++];
  }
};

struct Wires {
  std::mutex mutex;
  std::map<std::array<int, 3>, Route> routes;  // by from, to and channel
  std::map<int, std::deque<Letter>> letters;   // by to
  std::vector<Traffic> traffic;
};

class FakeRequest final : public Request {
 public:
  FakeRequest(Wires& wires, std::function<absl::StatusOr<bool>()> test)
      : wires_(wires), test_(std::move(test)) {}

  absl::StatusOr<bool> Test() override {
    const std::scoped_lock lock(wires_.mutex);
    return test_();
  }

 private:
  Wires& wires_;
  const std::function<absl::StatusOr<bool>()> test_;
};

class FakeTransport final : public Transport {
 public:
  FakeTransport(Wires& wires, int process, int processes)
      : wires_(wires), process_(process), processes_(processes) {}

  [[nodiscard]] int process() const override { return process_; }
  [[nodiscard]] int processes() const override { return processes_; }

  std::unique_ptr<Request> Send(int to, int channel, std::span<const std::byte> bytes) override {
    const std::scoped_lock lock(wires_.mutex);
    ++wires_.traffic[process_].messages;
    wires_.traffic[process_].bytes += std::ssize(bytes);
    Route& route = wires_.routes[{process_, to, channel}];
    Message& message = route.Next(route.sends);
    message.sent.emplace(bytes.begin(), bytes.end());
    return std::make_unique<FakeRequest>(wires_, [&message] { return message.wanted; });
  }

  std::unique_ptr<Request> Receive(int from, int channel, std::span<std::byte> bytes) override {
    const std::scoped_lock lock(wires_.mutex);
    Route& route = wires_.routes[{from, process_, channel}];
    Message& message = route.Next(route.receives);
    message.wanted = true;
    return std::make_unique<FakeRequest>(wires_, [&message, bytes]() -> absl::StatusOr<bool> {
      if (!message.sent) return false;
      if (message.sent->size() != bytes.size()) return SizesDiffer();
      std::ranges::copy(*std::exchange(message.sent, std::nullopt), bytes.begin());
      return true;
    });
  }

  void Post(int to, std::string letter) override {
    const std::scoped_lock lock(wires_.mutex);
    wires_.letters[to].push_back({process_, std::move(letter)});
  }

  std::optional<Letter> Collect() override {
    const std::scoped_lock lock(wires_.mutex);
    std::deque<Letter>& queue = wires_.letters[process_];
    if (queue.empty()) return std::nullopt;
    Letter letter = std::move(queue.front());
    queue.pop_front();
    return letter;
  }

  bool AllPosted() override { return true; }
  absl::Status Close() override { return absl::OkStatus(); }

 private:
  Wires& wires_;
  const int process_;
  const int processes_;
};

}  // namespace

std::vector<Traffic> OnProcesses(int processes, const std::function<void(Job&)>& body,
                                 Seconds timeout) {
  Wires wires;
  wires.traffic.resize(processes);
  std::vector<std::jthread> threads;
  threads.reserve(processes);
  for (int process = 0; process < processes; ++process) {
    threads.emplace_back([&, process] {
      Job job(std::make_unique<FakeTransport>(wires, process, processes), timeout);
      body(job);
    });
  }
  threads.clear();
  return wires.traffic;
}

}  // namespace lockstep::runtime
