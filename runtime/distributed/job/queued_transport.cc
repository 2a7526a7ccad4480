#include "runtime/distributed/job/queued_transport.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

// Progress sleeps for up to this long, since a caller that spins would take a core from the
// workers.
constexpr std::chrono::milliseconds kPause{1};

}  // namespace

absl::Status QueuedTransport::Send(int to, std::span<const std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  peers_[to].started.sends.push_back(bytes);
  return absl::OkStatus();
}

absl::Status QueuedTransport::Receive(int from, std::span<std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  peers_[from].started.receives.push_back(bytes);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int>> QueuedTransport::Progress() {
  std::unique_lock lock(mutex_);
  for (Peer& peer : peers_) {
    if (peer.current || peer.started.empty()) continue;
    peer.current = std::exchange(peer.started, {});
    peer.has_transfers.notify_one();
  }
  progressed_.wait_for(lock, kPause, [&] {
    return std::ranges::none_of(peers_, [](const Peer& peer) { return peer.current.has_value(); });
  });
  std::vector<int> awaited;
  for (int number = 0; number < processes(); ++number) {
    const Peer& peer = peers_[number];
    if (!peer.current && peer.started.empty()) continue;
    LOCKSTEP_RETURN_IF_ERROR(peer.error);
    awaited.push_back(number);
  }
  return awaited;
}

void QueuedTransport::Post(int to, std::string letter) {
  const std::scoped_lock lock(mutex_);
  peers_[to].letters.push_back(std::move(letter));
  peers_[to].has_letters.notify_one();
}

std::optional<Letter> QueuedTransport::Collect() {
  const std::scoped_lock lock(mutex_);
  if (inbox_.empty()) return std::nullopt;
  Letter letter = std::move(inbox_.front());
  inbox_.pop_front();
  return letter;
}

bool QueuedTransport::AllPosted() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(peers_,
                             [](const Peer& peer) { return peer.ended || peer.letters.empty(); });
}

bool QueuedTransport::HasEnded(int peer) {
  const std::scoped_lock lock(mutex_);
  return peers_[peer].ended;
}

absl::Status QueuedTransport::Close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (Peer& peer : peers_) {
    peer.has_transfers.notify_one();
    peer.has_letters.notify_one();
  }
  return absl::OkStatus();
}

std::optional<QueuedTransport::Transfers> QueuedTransport::TakeTransfers(int peer) {
  std::unique_lock lock(mutex_);
  Peer& queues = peers_[peer];
  queues.has_transfers.wait(lock, [&] { return closed_ || queues.current; });
  return queues.current;
}

void QueuedTransport::FinishTransfers(int peer) {
  {
    const std::scoped_lock lock(mutex_);
    peers_[peer].current.reset();
  }
  progressed_.notify_one();
}

void QueuedTransport::FailTransfers(int peer, const absl::Status& error) {
  const std::scoped_lock lock(mutex_);
  peers_[peer].error.Update(error);
}

std::optional<std::string> QueuedTransport::TakeLetter(int peer) {
  std::unique_lock lock(mutex_);
  Peer& queues = peers_[peer];
  queues.has_letters.wait(lock, [&] { return closed_ || !queues.letters.empty(); });
  if (queues.letters.empty()) return std::nullopt;
  return queues.letters.front();
}

void QueuedTransport::FinishLetter(int peer) {
  const std::scoped_lock lock(mutex_);
  peers_[peer].letters.pop_front();
}

void QueuedTransport::Deliver(Letter letter) {
  const std::scoped_lock lock(mutex_);
  inbox_.push_back(std::move(letter));
}

void QueuedTransport::MarkEnded(int peer) {
  const std::scoped_lock lock(mutex_);
  peers_[peer].ended = true;
}

}  // namespace lockstep::runtime
