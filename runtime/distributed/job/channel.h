// Exchanges among some processes of a job. All of them make the same ones in the same order, and
// one thread of each calls at a time. Lists have an entry for each of the processes, this one
// included.
//
// Every exchange sends from the room that Outgoing gave, and returns what came from each process,
// one after another. That stays valid until the next exchange.
//
// Large pieces go through the transport's own collectives, if it has any. Small ones are relayed in
// log2(processes) rounds by Bruck's algorithms, since a library's non-blocking collectives may send
// a message to every process, as Open MPI's do.

#ifndef RUNTIME_DISTRIBUTED_JOB_CHANNEL_H_
#define RUNTIME_DISTRIBUTED_JOB_CHANNEL_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/distributed/job/network.h"

namespace lockstep::runtime {

struct ByteRange {
  int64_t offset = 0;
  int64_t bytes = 0;
};

class Channel {
 public:
  using Incoming = absl::StatusOr<std::span<std::byte>>;

  // `processes` is in order. Channels that are used at the same time and share two processes must
  // have different numbers.
  Channel(Network& network, int number, std::vector<int> processes);

  // Gives it the transport's own collectives. It waits for the others, so processes must connect
  // the channels that they share in the same order. kJobChannel needs no such call.
  absl::Status Connect();

  [[nodiscard]] int size() const { return static_cast<int>(processes_.size()); }
  // Of this process in the lists.
  [[nodiscard]] int place() const { return place_; }

  absl::StatusOr<std::span<std::byte>> Outgoing(int64_t bytes);

  // Sends each process its range, and receives the given number of bytes from each. Empty messages
  // are sent only with `wait_for_all`.
  Incoming Exchange(std::span<const ByteRange> to, std::span<const int64_t> from,
                    bool wait_for_all = false);

  // Sends every process the first `sizes[place()]` bytes.
  Incoming AllGather(std::span<const int64_t> sizes);

  // Process i has `senders[i] * receivers[j]` bytes for process j, one piece after another.
  Incoming AllToAll(std::span<const int64_t> senders, std::span<const int64_t> receivers);

  // Every process's words. All bring equally many; with none it is a barrier.
  absl::StatusOr<std::vector<std::vector<int64_t>>> ShareWords(std::span<const int64_t> own);

 private:
  // Runs `move`, which fills that many bytes of `incoming_`.
  Incoming Run(int64_t bytes, absl::FunctionRef<absl::Status()> move);

  absl::Status MoveDirectly(std::span<const ByteRange> to, std::span<const int64_t> from,
                            bool wait_for_all);
  absl::Status MoveByLibrary(absl::FunctionRef<std::unique_ptr<Request>()> start);
  absl::Status RelayAllGather(std::span<const int64_t> sizes);
  absl::Status RelayAllToAll(std::span<const int64_t> senders, std::span<const int64_t> receivers);

  // Sends to the process `distance` places on, and receives from the one as many places back.
  absl::Status Shift(int distance, std::span<const std::byte> sent, std::span<std::byte> received);
  [[nodiscard]] int PlaceAt(int distance) const { return (place_ + size() + distance) % size(); }

  Network& network_;
  const int number_;
  const std::vector<int> processes_;
  const int place_;
  std::unique_ptr<LibraryCollectives> own_collectives_;
  LibraryCollectives* collectives_ = nullptr;
  std::vector<std::byte> outgoing_;
  std::vector<std::byte> incoming_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_CHANNEL_H_
