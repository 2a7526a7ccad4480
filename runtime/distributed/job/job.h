// The processes of one run. A lone process is a job too, and needs no transport.
//
// All processes make the job's own exchanges in the same order, from one thread. Some of them may
// also open channels and pipes, which other threads can use at the same time. network.h says how
// waits end, and what follows a failure.

#ifndef RUNTIME_DISTRIBUTED_JOB_JOB_H_
#define RUNTIME_DISTRIBUTED_JOB_JOB_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/distributed/job/channel.h"
#include "runtime/distributed/job/network.h"
#include "runtime/distributed/job/pipe.h"
#include "runtime/distributed/job/transport.h"

namespace lockstep::runtime {

// How long a process or a GPU waits for another, unless the user says otherwise.
inline constexpr std::chrono::seconds kDefaultTimeout{600};

class Job {
 public:
  // While one lives, waits have no timeout. Giving up on a process that is writing the weights
  // would make the launcher kill it.
  class Patience {
   public:
    explicit Patience(Job& job) : job_(job) { job_.network_.AddPatience(1); }
    Patience(const Patience&) = delete;
    Patience& operator=(const Patience&) = delete;
    ~Patience() { job_.network_.AddPatience(-1); }

   private:
    Job& job_;
  };

  Job() : Job(nullptr, {}) {}
  Job(std::unique_ptr<Transport> transport, Seconds timeout);

  [[nodiscard]] int process() const { return network_.process(); }
  [[nodiscard]] int processes() const { return network_.processes(); }

  // OK until an exchange has failed, or this process has given up or left.
  [[nodiscard]] absl::Status failure() const { return network_.failure(); }

  // Room for what the next exchange sends.
  absl::StatusOr<std::span<std::byte>> Outgoing(int64_t bytes) { return all_.Outgoing(bytes); }

  // Sends each process, this one included, its range of that room, and receives the given number of
  // bytes from each. Returns them one after another, valid until the next exchange.
  absl::StatusOr<std::span<std::byte>> Exchange(std::span<const ByteRange> to,
                                                std::span<const int64_t> from) {
    return all_.Exchange(to, from, /*wait_for_all=*/true);
  }

  // Every process's words, by process. All bring equally many; with none it is a barrier.
  absl::StatusOr<std::vector<std::vector<int64_t>>> ShareWords(std::span<const int64_t> own) {
    return all_.ShareWords(own);
  }

  // Every process's bytes, of any length, by process.
  absl::StatusOr<std::vector<std::string>> Share(std::string_view own);

  // The same, but only process 0 gets them. The others get empty strings.
  absl::StatusOr<std::vector<std::string>> GatherAtFirst(std::string_view own);

  // Each is made when it is first asked for, and lives as long as the job. `number` is above
  // kJobChannel.
  Channel& OpenChannel(int number, const std::vector<int>& processes);
  Pipe& OpenPipe(int number, int peer);

  // When one process dies, a launcher signals the rest and kills them a moment later. So once
  // `interruption` returns an error, a wait that does not end at once fails with it. Any thread may
  // call it.
  void InterruptWith(std::function<absl::Status()> interruption) {
    network_.InterruptWith(std::move(interruption));
  }

  // Waits are not interrupted while giving up would spoil the states.
  void set_interruptible(bool interruptible) { network_.set_interruptible(interruptible); }

  // Fails the job here, which ends the waits of all threads. Leave must follow.
  void GiveUp() { network_.GiveUp(); }

  // Does not wait. Only the first call counts.
  void Leave(const absl::Status& cause) { network_.Leave(cause); }

  // After Leave, on process 0: waits until all the others have called Report, and so have saved
  // what they could. False if one stalls.
  [[nodiscard]] bool AwaitOthers() { return network_.AwaitOthers(); }

  // After Leave. Calls `report` with the job's earliest real failure, on process 0, or on the next
  // if that one is silent. The others return when that is done, since a launcher ends the job as
  // soon as any process exits.
  void Report(absl::FunctionRef<void(const absl::Status&)> report) { network_.Report(report); }

  // After Report, on any process: the earliest real failure that it has heard of.
  [[nodiscard]] absl::Status Cause() const { return network_.Cause(); }

  // Ends a job in which every process has finished its last exchange. If the transport's Close
  // waits for no other process, this may also follow Leave.
  absl::Status Close() { return network_.Close(); }

 private:
  absl::StatusOr<std::vector<std::string>> Deliver(std::string_view own, bool to_all);

  std::mutex mutex_;  // guards the two maps, which outlive the network's thread
  std::map<std::pair<int, std::vector<int>>, Channel> channels_;
  std::map<std::pair<int, int>, Pipe> pipes_;
  Network network_;
  Channel all_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_JOB_H_
