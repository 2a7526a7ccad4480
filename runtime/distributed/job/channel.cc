#include "runtime/distributed/job/channel.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

// Two processes exchange one message each way, which no collective improves on.
constexpr int kLeastForCollectives = 3;

// The largest pieces that are relayed. That costs an allgather only latency, but an all-to-all
// sends each piece log2(processes) / 2 times.
constexpr int64_t kRelayedGatherBytes = 8192;
constexpr int64_t kRelayedAllToAllBytes = 64;

int64_t Sum(std::span<const int64_t> sizes) { return std::reduce(sizes.begin(), sizes.end()); }

std::vector<int64_t> Times(std::span<const int64_t> sizes, int64_t factor) {
  std::vector<int64_t> products(sizes.begin(), sizes.end());
  for (int64_t& product : products) product *= factor;
  return products;
}

std::vector<ByteRange> OneAfterAnother(std::span<const int64_t> sizes) {
  std::vector<ByteRange> ranges;
  int64_t offset = 0;
  for (const int64_t bytes : sizes)
    ranges.push_back({std::exchange(offset, offset + bytes), bytes});
  return ranges;
}

std::span<std::byte> AtLeast(std::vector<std::byte>& buffer, int64_t bytes) {
  if (std::ssize(buffer) < bytes) buffer.resize(bytes);
  return std::span(buffer).first(bytes);
}

}  // namespace

Channel::Channel(Network& network, int number, std::vector<int> processes)
    : network_(network),
      number_(number),
      processes_(std::move(processes)),
      place_(
          static_cast<int>(std::ranges::find(processes_, network.process()) - processes_.begin())) {
  if (number == kJobChannel && size() >= kLeastForCollectives) collectives_ = network.collectives();
}

absl::Status Channel::Connect() {
  if (collectives_ != nullptr || network_.collectives() == nullptr ||
      size() < kLeastForCollectives) {
    return absl::OkStatus();
  }
  // The library waits without a limit, so it is called only when all are about to call it.
  LOCKSTEP_RETURN_IF_ERROR(ShareWords({}).status());
  LOCKSTEP_ASSIGN_OR_RETURN(own_collectives_, network_.CollectivesAmong(processes_));
  collectives_ = own_collectives_.get();
  return absl::OkStatus();
}

absl::StatusOr<std::span<std::byte>> Channel::Outgoing(int64_t bytes) {
  LOCKSTEP_RETURN_IF_ERROR(network_.failure());
  return AtLeast(outgoing_, bytes);
}

Channel::Incoming Channel::Run(int64_t bytes, absl::FunctionRef<absl::Status()> move) {
  LOCKSTEP_RETURN_IF_ERROR(network_.failure());
  AtLeast(incoming_, bytes);
  LOCKSTEP_RETURN_IF_ERROR(move());
  network_.CountExchange(number_, processes_);
  return std::span(incoming_).first(bytes);
}

Channel::Incoming Channel::Exchange(std::span<const ByteRange> to, std::span<const int64_t> from,
                                    bool wait_for_all) {
  if (to[place_].bytes != from[place_]) return SizesDiffer();
  return Run(Sum(from), [&] { return MoveDirectly(to, from, wait_for_all); });
}

Channel::Incoming Channel::AllGather(std::span<const int64_t> sizes) {
  const int64_t total = Sum(sizes);
  return Run(total, [&] {
    if (collectives_ != nullptr && total == 0) {
      return MoveByLibrary([&] { return collectives_->Barrier(); });
    }
    if (total <= size() * kRelayedGatherBytes) return RelayAllGather(sizes);
    if (collectives_ == nullptr || total > LibraryCollectives::kMaxBytes) {
      return MoveDirectly(std::vector(size(), ByteRange{0, sizes[place_]}), sizes, true);
    }
    return MoveByLibrary([&] {
      return collectives_->AllGather(std::span(outgoing_).first(sizes[place_]), incoming_.data(),
                                     sizes);
    });
  });
}

Channel::Incoming Channel::AllToAll(std::span<const int64_t> senders,
                                    std::span<const int64_t> receivers) {
  const std::vector<int64_t> sent = Times(receivers, senders[place_]);
  const std::vector<int64_t> received = Times(senders, receivers[place_]);
  // Every process must make the same choice.
  const int64_t most = std::max(std::ranges::max(senders) * Sum(receivers),
                                Sum(senders) * std::ranges::max(receivers));
  return Run(Sum(received), [&] {
    if (most <= size() * kRelayedAllToAllBytes) return RelayAllToAll(senders, receivers);
    if (collectives_ == nullptr || most > LibraryCollectives::kMaxBytes) {
      return MoveDirectly(OneAfterAnother(sent), received, true);
    }
    return MoveByLibrary(
        [&] { return collectives_->AllToAll(outgoing_.data(), sent, incoming_.data(), received); });
  });
}

absl::StatusOr<std::vector<std::vector<int64_t>>> Channel::ShareWords(
    std::span<const int64_t> own) {
  const int64_t bytes = std::ssize(std::as_bytes(own));
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> outgoing, Outgoing(bytes));
  std::ranges::copy(std::as_bytes(own), outgoing.begin());
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<const std::byte> incoming,
                            AllGather(std::vector(size(), bytes)));
  std::vector<std::vector<int64_t>> all(size(), std::vector<int64_t>(own.size()));
  for (int place = 0; place < size(); ++place) {
    std::ranges::copy(incoming.subspan(place * bytes, bytes),
                      std::as_writable_bytes(std::span(all[place])).begin());
  }
  return all;
}

absl::Status Channel::MoveDirectly(std::span<const ByteRange> to, std::span<const int64_t> from,
                                   bool wait_for_all) {
  const std::vector<ByteRange> places = OneAfterAnother(from);
  const auto part = [](std::vector<std::byte>& buffer, ByteRange range) {
    return std::span(buffer).subspan(range.offset, range.bytes);
  };
  std::vector<Network::Transfer> transfers;
  // Each process starts with another, so that they do not all send to the same one at once.
  for (int distance = 1; distance < size(); ++distance) {
    if (const int peer = PlaceAt(-distance); wait_for_all || from[peer] > 0) {
      transfers.push_back(
          network_.Receive(processes_[peer], number_, part(incoming_, places[peer])));
    }
    if (const int peer = PlaceAt(distance); wait_for_all || to[peer].bytes > 0) {
      transfers.push_back(network_.Send(processes_[peer], number_, part(outgoing_, to[peer])));
    }
  }
  std::ranges::copy(part(outgoing_, to[place_]), part(incoming_, places[place_]).begin());
  return network_.Await(number_, processes_, transfers);
}

absl::Status Channel::MoveByLibrary(absl::FunctionRef<std::unique_ptr<Request>()> start) {
  return network_.Await(number_, processes_, std::array{network_.StartCollective(start)});
}

absl::Status Channel::Shift(int distance, std::span<const std::byte> sent,
                            std::span<std::byte> received) {
  return network_.Await(
      number_, processes_,
      std::array{network_.Receive(processes_[PlaceAt(-distance)], number_, received),
                 network_.Send(processes_[PlaceAt(distance)], number_, sent)});
}

// A process holds its own piece and then those of the next ones, twice as many after each round.
absl::Status Channel::RelayAllGather(std::span<const int64_t> sizes) {
  std::vector<int64_t> starts = {0};
  for (int i = 0; i < size(); ++i) starts.push_back(starts.back() + sizes[PlaceAt(i)]);
  const std::span<std::byte> all = std::span(incoming_).first(starts.back());
  std::copy_n(outgoing_.begin(), starts[1], all.begin());
  for (int held = 1; held < size(); held *= 2) {
    const int more = std::min(held, size() - held);
    LOCKSTEP_RETURN_IF_ERROR(Shift(-held, all.first(starts[more]),
                                   all.subspan(starts[held], starts[held + more] - starts[held])));
  }
  std::ranges::rotate(all, all.begin() + starts[size() - place_]);
  return absl::OkStatus();
}

// Slot i holds a piece whose whole way is i places. It goes that way one binary digit in each
// round.
absl::Status Channel::RelayAllToAll(std::span<const int64_t> senders,
                                    std::span<const int64_t> receivers) {
  const std::vector<ByteRange> own = OneAfterAnother(Times(receivers, senders[place_]));
  std::vector<std::vector<std::byte>> slots(size());
  for (int i = 0; i < size(); ++i) {
    const auto first = outgoing_.begin() + own[PlaceAt(i)].offset;
    slots[i].assign(first, first + own[PlaceAt(i)].bytes);
  }
  for (int digit = 1; digit < size(); digit *= 2) {
    std::vector<std::byte> sent;
    int64_t received = 0;
    for (int i = digit; i < size(); i = (i + 1) | digit) {
      sent.insert(sent.end(), slots[i].begin(), slots[i].end());
      const int gone = i % (2 * digit);
      slots[i].resize(senders[PlaceAt(-gone)] * receivers[PlaceAt(i - gone)]);
      received += std::ssize(slots[i]);
    }
    const std::span<std::byte> outgoing = AtLeast(outgoing_, std::ssize(sent));
    std::ranges::copy(sent, outgoing.begin());
    LOCKSTEP_RETURN_IF_ERROR(Shift(digit, outgoing, AtLeast(incoming_, received)));
    auto next = incoming_.begin();
    for (int i = digit; i < size(); i = (i + 1) | digit) {
      next = std::ranges::copy_n(next, std::ssize(slots[i]), slots[i].begin()).in;
    }
  }
  auto next = incoming_.begin();
  for (int from = 0; from < size(); ++from)
    next = std::ranges::copy(slots[PlaceAt(-from)], next).out;
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
