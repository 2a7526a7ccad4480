#include "runtime/distributed/job/queued_transport.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

// A wait sleeps for up to this long at a time, since one that spun would take a core from the
// workers.
constexpr std::chrono::milliseconds kPause{1};

template <typename T>
T TakeFirst(std::deque<T>& queue) {
  T first = std::move(queue.front());
  queue.pop_front();
  return first;
}

}  // namespace

class QueuedTransport::QueuedRequest final : public Request {
 public:
  // A Send has an empty `target`.
  QueuedRequest(QueuedTransport& transport, int peer, std::shared_ptr<Message> message,
                std::span<std::byte> target)
      : transport_(transport), peer_(peer), message_(std::move(message)), target_(target) {}

  absl::StatusOr<bool> Test() override {
    if (const std::scoped_lock lock(transport_.mutex_); !message_->finished) {
      LOCKSTEP_RETURN_IF_ERROR(transport_.peers_[peer_].error);
      return false;
    }
    if (message_->room.size() != target_.size()) return SizesDiffer();
    std::ranges::copy(message_->kept, target_.begin());
    return true;
  }

  void Pause() override {
    std::unique_lock lock(transport_.mutex_);
    transport_.progressed_.wait_for(lock, kPause, [&] { return message_->finished; });
  }

 private:
  QueuedTransport& transport_;
  const int peer_;
  const std::shared_ptr<Message> message_;
  const std::span<std::byte> target_;
};

std::unique_ptr<Request> QueuedTransport::Send(int to, int channel,
                                               std::span<const std::byte> bytes) {
  const auto message = std::make_shared<Message>(Outgoing{channel, bytes});
  const std::scoped_lock lock(mutex_);
  peers_[to].sends.push_back(message);
  peers_[to].has_sends.notify_one();
  return std::make_unique<QueuedRequest>(*this, to, message, std::span<std::byte>());
}

std::unique_ptr<Request> QueuedTransport::Receive(int from, int channel,
                                                  std::span<std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  Messages& unexpected = peers_[from].unexpected[channel];
  auto message = !unexpected.empty() ? TakeFirst(unexpected)
                                     : peers_[from].expected[channel].emplace_back(
                                           std::make_shared<Message>(Outgoing{}, bytes));
  return std::make_unique<QueuedRequest>(*this, from, std::move(message), bytes);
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
    peer.has_sends.notify_one();
    peer.has_letters.notify_one();
  }
  return absl::OkStatus();
}

std::optional<QueuedTransport::Outgoing> QueuedTransport::TakeSend(int peer) {
  std::unique_lock lock(mutex_);
  Peer& queues = peers_[peer];
  queues.has_sends.wait(lock, [&] { return closed_ || !queues.sends.empty(); });
  if (queues.sends.empty()) return std::nullopt;
  return queues.sends.front()->outgoing;
}

void QueuedTransport::FinishSend(int peer) {
  const std::scoped_lock lock(mutex_);
  TakeFirst(peers_[peer].sends)->finished = true;
  progressed_.notify_all();
}

std::span<std::byte> QueuedTransport::BeginArrival(int peer, int channel, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  Peer& queues = peers_[peer];
  Messages& expected = queues.expected[channel];
  queues.arriving = !expected.empty()
                        ? TakeFirst(expected)
                        : queues.unexpected[channel].emplace_back(std::make_shared<Message>());
  Message& message = *queues.arriving;
  if (message.room.size() != bytes) {
    message.kept.resize(bytes);
    message.room = message.kept;
  }
  return message.room;
}

void QueuedTransport::FinishArrival(int peer) {
  const std::scoped_lock lock(mutex_);
  std::exchange(peers_[peer].arriving, nullptr)->finished = true;
  progressed_.notify_all();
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
