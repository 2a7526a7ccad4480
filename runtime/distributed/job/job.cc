#include "runtime/distributed/job/job.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <thread>

#include "runtime/base/status.h"
#include "runtime/distributed/job/differences.h"

namespace lockstep::runtime {
namespace {

using namespace std::chrono_literals;

// How long a process that is alive and waiting may take to answer a letter.
constexpr Seconds kGrace = 1s;

// What can be spared once a launcher has begun to end the job.
constexpr Seconds kMoment = 50ms;

// A letter that tells of a departure is this and then the message. An empty one says that the
// failure has been reported, and kReady that its sender only waits for that.
constexpr std::string_view kReady = "r";
struct LetterHead {
  int64_t exchanges;
  int64_t code;
};

// Paces a polling loop, and measures it. A long gap means that this process was itself suspended,
// perhaps with the whole job, and is not held against the others.
class Wait {
 public:
  [[nodiscard]] Seconds elapsed() const { return elapsed_; }

  void Pause() {
    if (elapsed_ < 5ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(50us);
    }
    const auto now = std::chrono::steady_clock::now();
    elapsed_ += std::min<Seconds>(now - std::exchange(last_, now), 250ms);
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  Seconds elapsed_{};
};

std::span<std::byte> AtLeast(std::vector<std::byte>& buffer, int64_t bytes) {
  if (std::ssize(buffer) < bytes) buffer.resize(bytes);
  return std::span(buffer).first(bytes);
}

absl::Status AnotherFailed() { return absl::AbortedError("another process failed"); }

}  // namespace

Job::Job(std::unique_ptr<Transport> transport, Seconds timeout)
    : process_(transport->process()),
      processes_(transport->processes()),
      timeout_(timeout),
      departures_(processes_),
      transport_(std::move(transport)) {}

absl::StatusOr<std::span<std::byte>> Job::Outgoing(int64_t bytes) {
  LOCKSTEP_RETURN_IF_ERROR(failure_);
  return AtLeast(outgoing_, bytes);
}

absl::StatusOr<std::span<std::byte>> Job::Exchange(std::span<const ByteRange> to,
                                                   std::span<const int64_t> from) {
  LOCKSTEP_RETURN_IF_ERROR(failure_);
  const std::span<std::byte> incoming = AtLeast(incoming_, std::reduce(from.begin(), from.end()));
  failure_ = Transfer(to, from);
  LOCKSTEP_RETURN_IF_ERROR(failure_);
  ++exchanges_;
  return incoming;
}

absl::Status Job::Transfer(std::span<const ByteRange> to, std::span<const int64_t> from) {
  std::byte* next = incoming_.data();
  for (int peer = 0; peer < processes_; ++peer) {
    const auto sent = std::span(outgoing_).subspan(to[peer].offset, to[peer].bytes);
    const std::span<std::byte> received(next, from[peer]);
    next += from[peer];
    if (peer != process_) {
      LOCKSTEP_RETURN_IF_ERROR(transport_->Receive(peer, received));
      LOCKSTEP_RETURN_IF_ERROR(transport_->Send(peer, sent));
    } else if (sent.size() == received.size()) {
      std::copy_n(sent.data(), sent.size(), received.data());
    } else {
      return SizesDiffer();
    }
  }
  return processes_ == 1 ? absl::OkStatus() : AwaitTransfers();
}

absl::Status Job::AwaitTransfers() {
  for (Wait wait;; wait.Pause()) {
    const absl::StatusOr<std::vector<int>> progress = transport_->Progress();
    if (progress.ok() && progress->empty()) return absl::OkStatus();
    if (progress.ok() && wait.elapsed() < 1ms) continue;

    ReadLetters();
    for (const std::optional<Departure>& departure : departures_) {
      if (departure && departure->exchanges <= exchanges_) return AnotherFailed();
    }
    // A connection that is lost after its process has left is not the cause.
    LOCKSTEP_RETURN_IF_ERROR(progress.status());
    const std::vector<int>& awaited = *progress;
    if (wait.elapsed() > timeout_ && patience_ == 0) {
      return absl::DeadlineExceededError(
          absl::StrCat(NameProcesses(awaited), " did not answer for ", timeout_.count(),
                       " s; if that is no sign of trouble, raise --timeout"));
    }
    if (wait.elapsed() < kMoment || !interruptible_ || !interruption_) continue;
    if (const absl::Status status = interruption_(); !status.ok()) {
      return {status.code(),
              absl::StrCat(status.message(), " while waiting for ", NameProcesses(awaited))};
    }
  }
}

absl::StatusOr<std::vector<std::vector<int64_t>>> Job::ShareWords(std::span<const int64_t> own) {
  const int64_t bytes = std::ssize(std::as_bytes(own));
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> outgoing, Outgoing(bytes));
  std::ranges::copy(std::as_bytes(own), outgoing.begin());
  LOCKSTEP_ASSIGN_OR_RETURN(
      const std::span<const std::byte> incoming,
      Exchange(std::vector(processes_, ByteRange{0, bytes}), std::vector(processes_, bytes)));
  std::vector<std::vector<int64_t>> all(processes_, std::vector<int64_t>(own.size()));
  for (int peer = 0; peer < processes_; ++peer) {
    std::ranges::copy(incoming.subspan(peer * bytes, bytes),
                      std::as_writable_bytes(std::span(all[peer])).begin());
  }
  return all;
}

absl::StatusOr<std::vector<std::string>> Job::Share(std::string_view own) {
  return Deliver(own, processes_);
}

absl::StatusOr<std::vector<std::string>> Job::GatherAtFirst(std::string_view own) {
  return Deliver(own, 1);
}

absl::StatusOr<std::vector<std::string>> Job::Deliver(std::string_view own, int receivers) {
  const int64_t bytes = std::ssize(own);
  LOCKSTEP_ASSIGN_OR_RETURN(const auto lengths, ShareWords({&bytes, 1}));
  std::vector<ByteRange> to(processes_);
  std::vector<int64_t> from(processes_);
  for (int peer = 0; peer < processes_; ++peer) {
    if (peer < receivers) to[peer].bytes = bytes;
    if (process_ < receivers) from[peer] = lengths[peer][0];
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> outgoing, Outgoing(bytes));
  std::copy_n(reinterpret_cast<const std::byte*>(own.data()), bytes, outgoing.data());
  LOCKSTEP_ASSIGN_OR_RETURN(std::span<const std::byte> incoming, Exchange(to, from));
  std::vector<std::string> all;
  all.reserve(processes_);
  for (const int64_t length : from) {
    all.emplace_back(reinterpret_cast<const char*>(incoming.data()), length);
    incoming = incoming.subspan(length);
  }
  return all;
}

void Job::Leave(const absl::Status& cause) {
  if (departures_[process_]) return;
  departures_[process_] = Departure{exchanges_, cause};
  failure_.Update(absl::AbortedError("this process has left the job"));
  const LetterHead head{exchanges_, static_cast<int64_t>(cause.code())};
  PostToOthers(absl::StrCat(std::string_view(reinterpret_cast<const char*>(&head), sizeof(head)),
                            cause.message().substr(0, kMaxLetterBytes - sizeof(head))));
}

void Job::PostToOthers(const std::string& letter) {
  if (processes_ == 1) return;
  for (int peer = 0; peer < processes_; ++peer) {
    if (peer != process_) transport_->Post(peer, letter);
  }
  for (Wait wait; !transport_->AllPosted() && wait.elapsed() < kMoment;) wait.Pause();
}

void Job::ReadLetters() {
  if (processes_ == 1) return;
  while (const std::optional<Letter> letter = transport_->Collect()) {
    LetterHead head{};
    if (letter->bytes == kReady) {
      ++ready_;
      continue;
    }
    if (letter->bytes.size() < sizeof(head)) {
      reported_ = true;
      continue;
    }
    std::memcpy(&head, letter->bytes.data(), sizeof(head));
    departures_[letter->from] =
        Departure{head.exchanges,
                  {static_cast<absl::StatusCode>(head.code), letter->bytes.substr(sizeof(head))}};
  }
}

bool Job::AwaitOthers() {
  for (Wait wait;; wait.Pause()) {
    ReadLetters();
    if (ready_ == processes_ - 1) return true;
    if (wait.elapsed() > timeout_ || absl::IsDeadlineExceeded(Cause())) return false;
  }
}

void Job::Report(absl::FunctionRef<void(const absl::Status&)> report) {
  if (process_ != 0) transport_->Post(0, std::string(kReady));
  for (Wait wait;; wait.Pause()) {
    ReadLetters();
    if (reported_) return;
    if (wait.elapsed() >= TimeToReport()) break;
  }
  report(Cause());
  reported_ = true;
  PostToOthers("");
}

Seconds Job::TimeToReport() const {
  const auto left = [](const std::optional<Departure>& entry) { return entry.has_value(); };
  if (process_ == 0) {
    if (std::ranges::all_of(departures_, left)) return 0s;
    return absl::IsCancelled(Cause()) ? kMoment : kGrace;
  }
  // Process 0 may be in a long computation, or saving the weights, unless it is the one that
  // stalled or it is gone.
  const bool first_silent =
      transport_->HasEnded(0) || (!departures_[0] && absl::IsDeadlineExceeded(Cause()));
  const auto ahead = std::count_if(departures_.begin() + 1, departures_.begin() + process_, left);
  return (first_silent ? kGrace : timeout_ + 2 * kGrace) + static_cast<double>(ahead) * kGrace;
}

absl::Status Job::Cause() const {
  int culprit = -1;
  Departure earliest{INT64_MAX, AnotherFailed()};
  for (int peer = 0; peer < processes_; ++peer) {
    const std::optional<Departure>& departure = departures_[peer];
    if (departure && !absl::IsAborted(departure->cause) &&
        departure->exchanges < earliest.exchanges) {
      culprit = peer;
      earliest = *departure;
    }
  }
  const bool common = std::ranges::all_of(departures_, [&](const auto& departure) {
    return !departure || departure->cause == earliest.cause;
  });
  // A timeout names the process at fault, which is not the one that noticed.
  if (common || culprit < 0 || absl::IsDeadlineExceeded(earliest.cause)) return earliest.cause;
  return WithContext(absl::StrCat("process ", culprit), earliest.cause);
}

absl::Status Job::Close() { return transport_ == nullptr ? absl::OkStatus() : transport_->Close(); }

}  // namespace lockstep::runtime
