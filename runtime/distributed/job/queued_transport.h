// A transport that only queues its work, for worker threads that carry it out with calls that
// block. That is how Python lends a job the connections of torch.distributed.
//
// The job's thread therefore never runs Python. It needs no GIL, and no signal handler of a script
// can run, or raise an exception, in the middle of a step.
//
// Every other process, or peer, has queues of its own, so one that stalls holds up no other. The
// transfers that were started before a call of Progress go to a worker together, and the next ones
// only when those have finished.

#ifndef RUNTIME_DISTRIBUTED_JOB_QUEUED_TRANSPORT_H_
#define RUNTIME_DISTRIBUTED_JOB_QUEUED_TRANSPORT_H_

#include <condition_variable>
#include <deque>
#include <mutex>

#include "runtime/distributed/job/transport.h"

namespace lockstep::runtime {

class QueuedTransport final : public Transport {
 public:
  struct Transfers {
    std::vector<std::span<const std::byte>> sends;
    std::vector<std::span<std::byte>> receives;

    [[nodiscard]] bool empty() const { return sends.empty() && receives.empty(); }
  };

  QueuedTransport(int process, int processes) : process_(process), peers_(processes) {}

  [[nodiscard]] int process() const override { return process_; }
  [[nodiscard]] int processes() const override { return static_cast<int>(peers_.size()); }
  absl::Status Send(int to, std::span<const std::byte> bytes) override;
  absl::Status Receive(int from, std::span<std::byte> bytes) override;
  absl::StatusOr<std::vector<int>> Progress() override;
  void Post(int to, std::string letter) override;
  std::optional<Letter> Collect() override;
  bool AllPosted() override;
  bool HasEnded(int peer) override;

  // Tells the workers to stop, and does not wait for them or for other processes.
  absl::Status Close() override;

  // The rest is for the workers. Each Take waits for work, and gives nothing if there is none left
  // after Close.
  std::optional<Transfers> TakeTransfers(int peer);
  void FinishTransfers(int peer);

  // Any transfer with the peer that is unfinished, now or later, fails with the first such error.
  void FailTransfers(int peer, const absl::Status& error);

  std::optional<std::string> TakeLetter(int peer);
  void FinishLetter(int peer);
  void Deliver(Letter letter);

  // No more letters will come from the peer, and none can reach it.
  void MarkEnded(int peer);

 private:
  struct Peer {
    Transfers started;
    std::optional<Transfers> current;  // what the worker has, or is to take next
    absl::Status error;
    std::deque<std::string> letters;  // the first stays until it has been sent
    bool ended = false;
    std::condition_variable has_transfers;
    std::condition_variable has_letters;
  };

  const int process_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::deque<Letter> inbox_;
  std::condition_variable progressed_;
  bool closed_ = false;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_QUEUED_TRANSPORT_H_
