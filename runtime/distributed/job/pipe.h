// One end of a one-way queue of messages between two processes. One thread calls at a time.

#ifndef RUNTIME_DISTRIBUTED_JOB_PIPE_H_
#define RUNTIME_DISTRIBUTED_JOB_PIPE_H_

#include <cstddef>
#include <deque>
#include <span>
#include <vector>

#include "runtime/distributed/job/network.h"

namespace lockstep::runtime {

class Pipe {
 public:
  // No other pipe or channel with that process may have the same `number`.
  Pipe(Network& network, int number, int peer) : network_(network), number_(number), peer_(peer) {}

  // Takes a copy, and does not wait.
  absl::Status Send(std::span<const std::byte> bytes);
  // Waits until the oldest unfinished message has left, which bounds the memory for the copies.
  absl::Status FinishSend();

  absl::Status Receive(std::span<std::byte> bytes);

 private:
  struct Message {
    std::vector<std::byte> bytes;
    Network::Transfer transfer;
  };

  absl::Status Finish(const Network::Transfer& transfer);

  Network& network_;
  const int number_;
  const int peer_;
  std::deque<Message> unfinished_;
  std::vector<std::vector<std::byte>> spare_;
  std::vector<std::byte> incoming_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_PIPE_H_
