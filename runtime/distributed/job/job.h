// The processes of one run. A lone process is a job too, and needs no transport.
//
// All processes make the same exchanges in the same order, and in each one every process hears from
// every other. No wait outlasts the timeout, except under a Patience.
//
// A process that cannot go on calls Leave, which tells the others why, and after how many
// exchanges. They still finish those, and fail with kAborted in the next; so the work that survives
// does not depend on timing. They then leave too, and all call Report. A job that has failed stays
// so.
//
// An exchange that was given up may still be moving bytes, so transfers touch only the job's own
// buffers, which a failed job never changes again.

#ifndef RUNTIME_DISTRIBUTED_JOB_JOB_H_
#define RUNTIME_DISTRIBUTED_JOB_JOB_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/distributed/job/transport.h"

namespace lockstep::runtime {

using Seconds = std::chrono::duration<double>;

// How long a process or a GPU waits for another, unless the user says otherwise.
inline constexpr std::chrono::seconds kDefaultTimeout{600};

struct ByteRange {
  int64_t offset = 0;
  int64_t bytes = 0;
};

class Job {
 public:
  // While one lives, waits have no timeout. Giving up on a process that is writing the weights
  // would make the launcher kill it.
  class Patience {
   public:
    explicit Patience(Job& job) : job_(job) { ++job_.patience_; }
    Patience(const Patience&) = delete;
    Patience& operator=(const Patience&) = delete;
    ~Patience() { --job_.patience_; }

   private:
    Job& job_;
  };

  Job() = default;
  Job(std::unique_ptr<Transport> transport, Seconds timeout);

  [[nodiscard]] int process() const { return process_; }
  [[nodiscard]] int processes() const { return processes_; }

  // OK until an exchange has failed, or this process has left.
  [[nodiscard]] const absl::Status& failure() const { return failure_; }

  // Room for what the next exchange sends.
  absl::StatusOr<std::span<std::byte>> Outgoing(int64_t bytes);

  // Sends each process, this one included, its range of that room, and receives the given number of
  // bytes from each. Returns them one after another, valid until the next exchange.
  absl::StatusOr<std::span<std::byte>> Exchange(std::span<const ByteRange> to,
                                                std::span<const int64_t> from);

  // Every process's words, by process. All bring equally many; with none it is a barrier.
  absl::StatusOr<std::vector<std::vector<int64_t>>> ShareWords(std::span<const int64_t> own);

  // Every process's bytes, of any length, by process.
  absl::StatusOr<std::vector<std::string>> Share(std::string_view own);

  // The same, but only process 0 gets them. The others get empty strings.
  absl::StatusOr<std::vector<std::string>> GatherAtFirst(std::string_view own);

  // When one process dies, a launcher signals the rest and kills them a moment later. So once
  // `interruption` returns an error, a wait that does not end at once fails with it.
  void InterruptWith(std::function<absl::Status()> interruption) {
    interruption_ = std::move(interruption);
  }

  // Waits are not interrupted while giving up would spoil the states.
  void set_interruptible(bool interruptible) { interruptible_ = interruptible; }

  // Does not wait. Only the first call counts.
  void Leave(const absl::Status& cause);

  // After Leave, on process 0: waits until all the others have called Report, and so have saved
  // what they could. False if one stalls.
  [[nodiscard]] bool AwaitOthers();

  // After Leave. Calls `report` with the job's earliest real failure, on process 0, or on the next
  // if that one is silent. The others return when that is done, since a launcher ends the job as
  // soon as any process exits.
  void Report(absl::FunctionRef<void(const absl::Status&)> report);

  // After Report, on any process: the earliest real failure that it has heard of.
  [[nodiscard]] absl::Status Cause() const;

  // Ends a job in which every process has finished its last exchange. If the transport's Close
  // waits for no other process, this may also follow Leave.
  absl::Status Close();

 private:
  struct Departure {
    int64_t exchanges;
    absl::Status cause;
  };

  absl::StatusOr<std::vector<std::string>> Deliver(std::string_view own, int receivers);
  absl::Status Transfer(std::span<const ByteRange> to, std::span<const int64_t> from);
  absl::Status AwaitTransfers();
  void PostToOthers(const std::string& letter);
  void ReadLetters();
  [[nodiscard]] Seconds TimeToReport() const;

  int process_ = 0;
  int processes_ = 1;
  Seconds timeout_{};
  std::function<absl::Status()> interruption_;
  bool interruptible_ = true;
  int patience_ = 0;

  std::vector<std::byte> outgoing_;
  std::vector<std::byte> incoming_;
  int64_t exchanges_ = 0;  // finished
  absl::Status failure_;
  std::vector<std::optional<Departure>> departures_{1};  // by process
  int ready_ = 0;                                        // other processes that wait for the report
  bool reported_ = false;

  std::unique_ptr<Transport> transport_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_JOB_H_
