#include "runtime/distributed/job/membership.h"

#include <algorithm>
#include <cstring>

#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

int64_t CountOn(const std::map<int, int64_t>& counts, int channel) {
  const auto found = counts.find(channel);
  return found == counts.end() ? 0 : found->second;
}

}  // namespace

// NOLINTNEXTLINE(performance-enum-size)
enum class Membership::Subject : int64_t {
  kCount,      // its sender, which is about to leave, finished `value` exchanges on `channel`
  kDeparture,  // `value` is the cause's code, and its message follows
  kReady,
  kReported,
  kRollCall,
  kPresent,
};

struct Membership::Head {
  Subject subject;
  int64_t value = 0;
  int64_t channel = 0;
};

Membership::Membership(Transport* transport)
    : transport_(transport),
      process_(transport != nullptr ? transport->process() : 0),
      members_(transport != nullptr ? transport->processes() : 1) {}

void Membership::CountExchange(int channel, std::span<const int> processes) {
  for (const int process : processes) ++members_[process].finished_here[channel];
}

void Membership::Leave(const absl::Status& cause) {
  Member& own = members_[process_];
  own.cause = cause;
  own.finished_there = own.finished_here;
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    if (peer == process_) continue;
    for (const auto& [channel, count] : members_[peer].finished_here) {
      Post(peer, {Subject::kCount, count, channel});
    }
  }
  PostToOthers({Subject::kDeparture, static_cast<int64_t>(cause.code())}, cause.message());
}

void Membership::SayReady() { Post(0, {Subject::kReady}); }

void Membership::SayReported() {
  reported_ = true;
  PostToOthers({Subject::kReported});
}

void Membership::CallRoll() { PostToOthers({Subject::kRollCall}); }

void Membership::Post(int to, const Head& head, std::string_view text) {
  transport_->Post(
      to, absl::StrCat(std::string_view(reinterpret_cast<const char*>(&head), sizeof(head)),
                       text.substr(0, kMaxLetterBytes - sizeof(head))));
}

void Membership::PostToOthers(const Head& head, std::string_view text) {
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    if (peer != process_) Post(peer, head, text);
  }
}

void Membership::ReadLetters() {
  if (transport_ == nullptr) return;
  while (const std::optional<Letter> letter = transport_->Collect()) {
    Head head{};
    if (letter->bytes.size() < sizeof(head)) continue;
    std::memcpy(&head, letter->bytes.data(), sizeof(head));
    Member& sender = members_[letter->from];
    sender.heard = Clock::now();
    switch (head.subject) {
      case Subject::kCount:
        sender.finished_there[static_cast<int>(head.channel)] = head.value;
        break;
      case Subject::kDeparture:
        sender.cause.emplace(static_cast<absl::StatusCode>(head.value),
                             letter->bytes.substr(sizeof(head)));
        break;
      case Subject::kReady:
        ++ready_;
        break;
      case Subject::kReported:
        reported_ = true;
        break;
      case Subject::kRollCall:
        Post(letter->from, {Subject::kPresent});
        break;
      case Subject::kPresent:
        break;
    }
  }
}

bool Membership::HasLeftBeforeNext(int channel, std::span<const int> processes) const {
  return std::ranges::any_of(processes, [&](int process) {
    const Member& member = members_[process];
    return member.cause &&
           CountOn(member.finished_there, channel) <= CountOn(member.finished_here, channel);
  });
}

std::vector<int> Membership::SilentSince(Clock::time_point time) const {
  std::vector<int> silent;
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    if (peer != process_ && !HasLeft(peer) && members_[peer].heard < time) silent.push_back(peer);
  }
  return silent;
}

absl::Status Membership::Cause() const {
  int culprit = -1;
  int64_t earliest = INT64_MAX;
  absl::Status cause = AnotherProcessFailed();
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    const Member& member = members_[peer];
    const int64_t exchanges = CountOn(member.finished_there, kJobChannel);
    if (!member.cause || absl::IsAborted(*member.cause) || exchanges >= earliest) continue;
    culprit = peer;
    earliest = exchanges;
    cause = *member.cause;
  }
  const bool common = std::ranges::all_of(
      members_, [&](const Member& member) { return !member.cause || *member.cause == cause; });
  // A timeout names the process at fault, which is not the one that noticed.
  if (common || culprit < 0 || absl::IsDeadlineExceeded(cause)) return cause;
  return WithContext(absl::StrCat("process ", culprit), cause);
}

}  // namespace lockstep::runtime
