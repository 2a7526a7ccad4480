#include "runtime/distributed/job/pipe.h"

#include <algorithm>

#include "runtime/base/status.h"

namespace lockstep::runtime {

absl::Status Pipe::Send(std::span<const std::byte> bytes) {
  LOCKSTEP_RETURN_IF_ERROR(network_.failure());
  std::vector<std::byte> copy;
  if (!spare_.empty()) {
    copy = std::move(spare_.back());
    spare_.pop_back();
  }
  copy.assign(bytes.begin(), bytes.end());
  Message& message = unfinished_.emplace_back(std::move(copy));
  message.transfer = network_.Send(peer_, number_, message.bytes);
  network_.MoveInBackground(message.transfer);
  return absl::OkStatus();
}

absl::Status Pipe::FinishSend() {
  LOCKSTEP_RETURN_IF_ERROR(network_.failure());
  if (unfinished_.empty()) return absl::InternalError("there is no send to finish");
  LOCKSTEP_RETURN_IF_ERROR(Finish(unfinished_.front().transfer));
  spare_.push_back(std::move(unfinished_.front().bytes));
  unfinished_.pop_front();
  return absl::OkStatus();
}

absl::Status Pipe::Receive(std::span<std::byte> bytes) {
  LOCKSTEP_RETURN_IF_ERROR(network_.failure());
  if (incoming_.size() < bytes.size()) incoming_.resize(bytes.size());
  const std::span<std::byte> incoming = std::span(incoming_).first(bytes.size());
  LOCKSTEP_RETURN_IF_ERROR(Finish(network_.Receive(peer_, number_, incoming)));
  std::ranges::copy(incoming, bytes.begin());
  return absl::OkStatus();
}

absl::Status Pipe::Finish(const Network::Transfer& transfer) {
  LOCKSTEP_RETURN_IF_ERROR(network_.Await(number_, {&peer_, 1}, {&transfer, 1}));
  network_.CountExchange(number_, {&peer_, 1});
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
