#include "runtime/distributed/job/job.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

std::vector<int> NumbersBelow(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

Job::Job(std::unique_ptr<Transport> transport, Seconds timeout)
    : network_(std::move(transport), timeout),
      all_(network_, kJobChannel, NumbersBelow(network_.processes())) {}

absl::StatusOr<std::vector<std::string>> Job::Share(std::string_view own) {
  return Deliver(own, /*to_all=*/true);
}

absl::StatusOr<std::vector<std::string>> Job::GatherAtFirst(std::string_view own) {
  return Deliver(own, /*to_all=*/false);
}

absl::StatusOr<std::vector<std::string>> Job::Deliver(std::string_view own, bool to_all) {
  const int64_t bytes = std::ssize(own);
  LOCKSTEP_ASSIGN_OR_RETURN(const auto lengths, ShareWords({&bytes, 1}));
  std::vector<int64_t> from(processes());
  for (int peer = 0; peer < processes() && (to_all || process() == 0); ++peer) {
    from[peer] = lengths[peer][0];
  }
  std::vector<ByteRange> to_first(processes());
  to_first[0].bytes = bytes;
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> outgoing, Outgoing(bytes));
  std::copy_n(reinterpret_cast<const std::byte*>(own.data()), bytes, outgoing.data());
  LOCKSTEP_ASSIGN_OR_RETURN(std::span<const std::byte> incoming,
                            to_all ? all_.AllGather(from) : all_.Exchange(to_first, from));
  std::vector<std::string> all;
  all.reserve(processes());
  for (const int64_t length : from) {
    all.emplace_back(reinterpret_cast<const char*>(incoming.data()), length);
    incoming = incoming.subspan(length);
  }
  return all;
}

Channel& Job::OpenChannel(int number, const std::vector<int>& processes) {
  const std::scoped_lock lock(mutex_);
  return channels_.try_emplace({number, processes}, network_, number, processes).first->second;
}

Pipe& Job::OpenPipe(int number, int peer) {
  const std::scoped_lock lock(mutex_);
  return pipes_.try_emplace({number, peer}, network_, number, peer).first->second;
}

}  // namespace lockstep::runtime
