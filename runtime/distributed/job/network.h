// A transport that any thread may use, with waits that end when the job fails.
//
// No wait outlasts the timeout, except while the network is patient. A process that cannot go on
// calls Leave, which tells the others why, and after how many exchanges on each channel. They still
// finish those, and fail with kAborted in the next; so the work that survives does not depend on
// timing. They then leave too, and all call Report. A network that has failed stays so.
//
// A transfer that was given up may still be moving bytes. So transfers touch only the buffers of
// channels and pipes, which live as long as the job and are never changed once it has failed.

#ifndef RUNTIME_DISTRIBUTED_JOB_NETWORK_H_
#define RUNTIME_DISTRIBUTED_JOB_NETWORK_H_

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/distributed/job/membership.h"
#include "runtime/distributed/job/transport.h"
#include "runtime/distributed/job/wait.h"

namespace lockstep::runtime {

class Network {
 public:
  struct State;
  using Transfer = std::shared_ptr<State>;

  // A lone process has no transport.
  Network(std::unique_ptr<Transport> transport, Seconds timeout);

  [[nodiscard]] int process() const { return process_; }
  [[nodiscard]] int processes() const { return processes_; }

  // OK until a wait has failed, or this process has given up or left.
  [[nodiscard]] absl::Status failure() const;

  Transfer Send(int to, int channel, std::span<const std::byte> bytes);
  Transfer Receive(int from, int channel, std::span<std::byte> bytes);

  // The transport's own collectives, or null. They are called only through the next two.
  [[nodiscard]] LibraryCollectives* collectives() const { return collectives_; }
  Transfer StartCollective(absl::FunctionRef<std::unique_ptr<Request>()> start);
  absl::StatusOr<std::unique_ptr<LibraryCollectives>> CollectivesAmong(
      std::span<const int> processes);

  // MPI may move a message only while its sender polls. This has a thread do so.
  void MoveInBackground(const Transfer& transfer);

  // Waits for transfers that belong to the next exchange of `processes` on the channel.
  absl::Status Await(int channel, std::span<const int> processes,
                     std::span<const Transfer> transfers);
  void CountExchange(int channel, std::span<const int> processes);

  // Ends every wait, now and later. The others learn of it only from Leave.
  void GiveUp();

  // Job describes the rest.
  void AddPatience(int more) { patience_ += more; }
  void InterruptWith(std::function<absl::Status()> interruption);
  void set_interruptible(bool interruptible) { interruptible_ = interruptible; }
  void Leave(const absl::Status& cause);
  [[nodiscard]] bool AwaitOthers();
  void Report(absl::FunctionRef<void(const absl::Status&)> report);
  [[nodiscard]] absl::Status Cause() const;
  absl::Status Close();

 private:
  struct Waiter;

  // These need the lock.
  absl::Status WhyGiveUp(Waiter& waiter);
  [[nodiscard]] absl::Status TimedOut(const Waiter& waiter) const;
  [[nodiscard]] Seconds TimeToReport() const;
  void FlushLetters();

  void MoveTransfers(const std::stop_token& stop);

  const int process_;
  const int processes_;
  const Seconds timeout_;
  LibraryCollectives* const collectives_;
  std::atomic<bool> interruptible_ = true;
  std::atomic<int> patience_ = 0;

  mutable std::mutex mutex_;  // guards the rest
  const std::unique_ptr<Transport> transport_;
  Membership membership_;
  std::function<absl::Status()> interruption_;
  absl::Status failure_;
  std::vector<Transfer> given_up_;
  std::vector<Transfer> background_;
  std::condition_variable_any has_background_;
  std::jthread mover_;  // started when first needed
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_NETWORK_H_
