// A transport that only queues its work, for worker threads that carry it out with calls that
// block. That is how Python lends a job the connections of torch.distributed.
//
// The job's thread therefore never runs Python. It needs no GIL, and no signal handler of a script
// can run, or raise an exception, in the middle of a step.
//
// Every other process, or peer, has queues of its own, so one that stalls holds up no other. All
// channels share the connection with a peer. So that none waits behind another, a message is taken
// in as soon as it comes, and kept here if nobody has asked for it yet.

#ifndef RUNTIME_DISTRIBUTED_JOB_QUEUED_TRANSPORT_H_
#define RUNTIME_DISTRIBUTED_JOB_QUEUED_TRANSPORT_H_

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/distributed/job/transport.h"

namespace lockstep::runtime {

class QueuedTransport final : public Transport {
 public:
  struct Outgoing {
    int channel;
    std::span<const std::byte> bytes;
  };

  QueuedTransport(int process, int processes) : process_(process), peers_(processes) {}

  [[nodiscard]] int process() const override { return process_; }
  [[nodiscard]] int processes() const override { return static_cast<int>(peers_.size()); }
  std::unique_ptr<Request> Send(int to, int channel, std::span<const std::byte> bytes) override;
  std::unique_ptr<Request> Receive(int from, int channel, std::span<std::byte> bytes) override;
  void Post(int to, std::string letter) override;
  std::optional<Letter> Collect() override;
  bool AllPosted() override;
  bool HasEnded(int peer) override;

  // Tells the workers to stop, and does not wait for them or for other processes.
  absl::Status Close() override;

  // The rest is for the workers. Each Take waits for work, and gives nothing if there is none left
  // after Close.
  std::optional<Outgoing> TakeSend(int peer);
  void FinishSend(int peer);

  // Where to put the message that is coming from the peer.
  std::span<std::byte> BeginArrival(int peer, int channel, size_t bytes);
  void FinishArrival(int peer);

  // Any transfer with the peer that is unfinished, now or later, fails with the first such error.
  void FailTransfers(int peer, const absl::Status& error);

  std::optional<std::string> TakeLetter(int peer);
  void FinishLetter(int peer);
  void Deliver(Letter letter);

  // No more letters will come from the peer, and none can reach it.
  void MarkEnded(int peer);

 private:
  class QueuedRequest;

  struct Message {
    Outgoing outgoing{};
    std::span<std::byte> room;    // where an incoming one is put
    std::vector<std::byte> kept;  // that room, unless a Receive of its size was waiting
    bool finished = false;
  };
  using Messages = std::deque<std::shared_ptr<Message>>;

  struct Peer {
    Messages sends;                      // the first stays until it has been sent
    std::map<int, Messages> expected;    // by channel
    std::map<int, Messages> unexpected;  // by channel
    std::shared_ptr<Message> arriving;
    absl::Status error;
    std::deque<std::string> letters;  // the first stays until it has been sent
    bool ended = false;
    std::condition_variable has_sends;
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
