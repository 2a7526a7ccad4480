#include "runtime/distributed/job/network.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <set>

#include "runtime/base/status.h"
#include "runtime/distributed/job/differences.h"

namespace lockstep::runtime {
namespace {

using namespace std::chrono_literals;

// How long a process that is alive and waiting may take to answer a letter.
constexpr Seconds kGrace = 1s;

// What can be spared once a launcher has begun to end the job.
constexpr Seconds kMoment = 50ms;

// The background thread may share its core with a rank that computes.
constexpr std::chrono::microseconds kBetweenMoves = 200us;

}  // namespace

struct Network::State {
  // Whether there is nothing more to wait for.
  bool Test() {
    if (finished || !error.ok()) return true;
    const absl::StatusOr<bool> result = request->Test();
    error = result.status();
    finished = result.value_or(false);
    return finished || !error.ok();
  }

  std::unique_ptr<Request> request;
  std::optional<int> peer;  // none for a collective
  bool finished = false;
  absl::Status error;
};

// One call of Await.
struct Network::Waiter {
  // The processes with which transfers are unfinished, in order.
  [[nodiscard]] std::vector<int> Awaited(int own) const {
    std::set<int> awaited;
    for (const Transfer& transfer : transfers) {
      if (transfer->finished) continue;
      if (transfer->peer) {
        awaited.insert(*transfer->peer);
      } else {
        awaited.insert(processes.begin(), processes.end());
      }
    }
    awaited.erase(own);
    return {awaited.begin(), awaited.end()};
  }

  int channel;
  std::span<const int> processes;
  std::span<const Transfer> transfers;
  Wait wait;
  std::optional<Membership::Clock::time_point> roll_call;
};

Network::Network(std::unique_ptr<Transport> transport, Seconds timeout)
    : process_(transport != nullptr ? transport->process() : 0),
      processes_(transport != nullptr ? transport->processes() : 1),
      timeout_(timeout),
      collectives_(transport != nullptr ? transport->collectives() : nullptr),
      transport_(std::move(transport)),
      membership_(transport_.get()) {}

absl::Status Network::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

Network::Transfer Network::Send(int to, int channel, std::span<const std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  return std::make_shared<State>(transport_->Send(to, channel, bytes), to);
}

Network::Transfer Network::Receive(int from, int channel, std::span<std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  return std::make_shared<State>(transport_->Receive(from, channel, bytes), from);
}

Network::Transfer Network::StartCollective(absl::FunctionRef<std::unique_ptr<Request>()> start) {
  const std::scoped_lock lock(mutex_);
  return std::make_shared<State>(start());
}

absl::StatusOr<std::unique_ptr<LibraryCollectives>> Network::CollectivesAmong(
    std::span<const int> processes) {
  const std::scoped_lock lock(mutex_);
  return collectives_->Among(processes);
}

void Network::MoveInBackground(const Transfer& transfer) {
  const std::scoped_lock lock(mutex_);
  if (transfer->Test()) return;
  background_.push_back(transfer);
  if (!mover_.joinable()) {
    mover_ = std::jthread([this](const std::stop_token& stop) { MoveTransfers(stop); });
  }
  has_background_.notify_one();
}

void Network::MoveTransfers(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto has_work = [&] { return !background_.empty() && failure_.ok(); };
  while (has_background_.wait(lock, stop, has_work) && !stop.stop_requested()) {
    std::erase_if(background_, [](const Transfer& transfer) { return transfer->Test(); });
    lock.unlock();
    std::this_thread::sleep_for(kBetweenMoves);
    lock.lock();
  }
}

absl::Status Network::Await(int channel, std::span<const int> processes,
                            std::span<const Transfer> transfers) {
  for (Waiter waiter{channel, processes, transfers};; waiter.wait.Pause()) {
    Request* unfinished = nullptr;
    {
      const std::scoped_lock lock(mutex_);
      bool broken = false;
      for (const Transfer& transfer : transfers) {
        if (!transfer->Test()) unfinished = transfer->request.get();
        broken |= !transfer->error.ok();
      }
      if (!broken && unfinished == nullptr) return absl::OkStatus();
      if (failure_.ok() && (broken || waiter.wait.elapsed() >= 1ms)) failure_ = WhyGiveUp(waiter);
      if (!failure_.ok()) {
        given_up_.insert(given_up_.end(), transfers.begin(), transfers.end());
        return failure_;
      }
    }
    unfinished->Pause();
  }
}

absl::Status Network::WhyGiveUp(Waiter& waiter) {
  membership_.ReadLetters();
  if (membership_.HasLeftBeforeNext(waiter.channel, waiter.processes)) {
    return AnotherProcessFailed();
  }
  // A connection that is lost after its process has left is not the cause.
  for (const Transfer& transfer : waiter.transfers) LOCKSTEP_RETURN_IF_ERROR(transfer->error);

  const Seconds elapsed = waiter.wait.elapsed();
  if (patience_ == 0 && elapsed > timeout_ - std::min(kGrace, timeout_ / 2)) {
    if (waiter.roll_call && elapsed > timeout_) return TimedOut(waiter);
    if (!waiter.roll_call) {
      waiter.roll_call = Membership::Clock::now();
      membership_.CallRoll();
    }
  }
  if (elapsed < kMoment || !interruptible_ || !interruption_) return absl::OkStatus();
  absl::Status status = interruption_();
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(status.message(), " while waiting for ",
                                      NameProcesses(waiter.Awaited(process_)))};
}

// A process that is awaited may itself be waiting for the one at fault. The roll call tells them
// apart.
absl::Status Network::TimedOut(const Waiter& waiter) const {
  const std::vector<int> awaited = waiter.Awaited(process_);
  const std::vector<int> silent = membership_.SilentSince(*waiter.roll_call);
  std::vector<int> late;
  std::ranges::set_intersection(awaited, silent, std::back_inserter(late));
  if (late.empty()) late = silent.empty() ? awaited : silent;
  return absl::DeadlineExceededError(
      absl::StrCat(NameProcesses(late), " did not answer for ", timeout_.count(),
                   " s; if that is no sign of trouble, raise --timeout"));
}

void Network::CountExchange(int channel, std::span<const int> processes) {
  const std::scoped_lock lock(mutex_);
  membership_.CountExchange(channel, processes);
}

void Network::GiveUp() {
  const std::scoped_lock lock(mutex_);
  failure_.Update(absl::AbortedError("another rank failed"));
}

void Network::InterruptWith(std::function<absl::Status()> interruption) {
  const std::scoped_lock lock(mutex_);
  interruption_ = std::move(interruption);
}

void Network::Leave(const absl::Status& cause) {
  const std::scoped_lock lock(mutex_);
  if (membership_.HasLeft(process_)) return;
  failure_.Update(absl::AbortedError("this process has left the job"));
  membership_.Leave(cause);
  FlushLetters();
}

void Network::FlushLetters() {
  if (transport_ == nullptr) return;
  for (Wait wait; !transport_->AllPosted() && wait.elapsed() < kMoment;) wait.Pause();
}

bool Network::AwaitOthers() {
  for (Wait wait;; wait.Pause()) {
    const std::scoped_lock lock(mutex_);
    membership_.ReadLetters();
    if (membership_.others_ready()) return true;
    if (wait.elapsed() > timeout_ || absl::IsDeadlineExceeded(membership_.Cause())) return false;
  }
}

void Network::Report(absl::FunctionRef<void(const absl::Status&)> report) {
  if (process_ != 0) {
    const std::scoped_lock lock(mutex_);
    membership_.SayReady();
  }
  for (Wait wait;; wait.Pause()) {
    const std::scoped_lock lock(mutex_);
    membership_.ReadLetters();
    if (membership_.reported()) return;
    if (wait.elapsed() >= TimeToReport()) break;
  }
  report(Cause());
  const std::scoped_lock lock(mutex_);
  membership_.SayReported();
  FlushLetters();
}

Seconds Network::TimeToReport() const {
  const auto count_left = [&](int first, int end) {
    int count = 0;
    for (int process = first; process < end; ++process) count += membership_.HasLeft(process);
    return count;
  };
  const absl::Status cause = membership_.Cause();
  if (process_ == 0) {
    if (count_left(0, processes_) == processes_) return 0s;
    return absl::IsCancelled(cause) ? kMoment : kGrace;
  }
  // Process 0 may be in a long computation, or saving the weights, unless it is the one that
  // stalled or it is gone.
  const bool first_silent =
      transport_->HasEnded(0) || (!membership_.HasLeft(0) && absl::IsDeadlineExceeded(cause));
  return (first_silent ? kGrace : timeout_ + 2 * kGrace) + count_left(1, process_) * kGrace;
}

absl::Status Network::Cause() const {
  const std::scoped_lock lock(mutex_);
  return membership_.Cause();
}

absl::Status Network::Close() {
  const std::scoped_lock lock(mutex_);
  if (transport_ == nullptr) return absl::OkStatus();
  failure_.Update(absl::FailedPreconditionError("the job has ended"));  // so nothing polls again
  return transport_->Close();
}

}  // namespace lockstep::runtime
