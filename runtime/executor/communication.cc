// The executor's collectives, and the tensors that it passes between stages.

#include <algorithm>
#include <array>
#include <functional>

#include "runtime/base/status.h"
#include "runtime/executor/executor.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {
namespace {

bool Holds(const Allocation& buffer, std::initializer_list<int64_t> extents) {
  return DenseBytes(1, extents).value_or(INT64_MAX) <= buffer.bytes;
}

// The rank's part of that many things.
int64_t EvenCount(int64_t count, RankPlace place) {
  return count < 0 ? count : EvenShard(count, 1, place).bytes;
}

// The bytes of the rows that a gather or a reduce-scatter divides evenly, or 0.
template <typename Command>
int64_t UnitOf(const Command& command, const Sizes& sizes) {
  if (command.unit() >= 0) return sizes[command.unit()];
  return command.even() ? ByteWidth(command.dtype()) : 0;
}

}  // namespace

void Executor::FindWaits() {
  waits_.resize(instructions_.size());
  if (!overlaps_) return;
  const auto& commands = *program_.commands();
  // The number of each buffer's latest collective, from 1.
  std::vector<int32_t> last(buffers_.size());
  int32_t collectives = 0;
  for (uint32_t at = commands_.first; at < commands_.end; ++at) {
    const plan::Command& command = *commands.Get(at);
    const std::vector<uint32_t> buffers = BuffersOf(command);
    int32_t needed = 0;
    for (const uint32_t buffer : buffers) needed = std::max(needed, last[buffer]);
    // Collectives keep their order by themselves.
    if (needed > 0 && !IsCollective(command)) waits_[at] = collectives - needed;
    // On a CPU, a collective that fails must do so while the states are still unchanged.
    if (command.action_as_Commit() && !device_.asynchronous()) waits_[at] = 0;
    if (!IsCollective(command)) continue;
    ++collectives;
    for (const uint32_t buffer : buffers) last[buffer] = collectives;
  }

  // Those counts hold only for commands that run in a straight line, so no collective may be under
  // way where a body that holds one begins, pauses or ends. Both sides of a Branch count as its
  // body.
  for (uint32_t first = commands_.first; first < commands_.end; ++first) {
    const uint32_t end = std::max(jumps_[first], jumps_[first] > 0 ? jumps_[jumps_[first]] : 0);
    bool communicates = false;
    for (uint32_t at = first; at < end && !communicates; ++at)
      communicates = IsCollective(*commands.Get(at));
    if (!communicates) continue;
    waits_[first] = waits_[jumps_[first]] = waits_[end] = 0;
    if (const auto loop = pipelines_.find(first); loop != pipelines_.end() && loop->second.turn)
      waits_[*loop->second.turn] = 0;
  }
}

absl::Status Executor::Run(const plan::AllReduce* reduce) {
  reduced_.clear();
  for (const plan::Reduced* part : *reduce->parts()) {
    const Allocation& buffer = buffers_[part->buffer()];
    reduced_.push_back({buffer.data, buffer.bytes, part->dtype(), part->reduction()});
  }
  return communicator_.AllReduce(reduce->over(), reduced_);
}

absl::Status Executor::Run(const plan::AllGather* gather) {
  const Allocation& from = buffers_[gather->from()];
  const Allocation& to = buffers_[gather->to()];
  const GatheredBuffer buffer{from.data, sizes_[gather->outer()], sizes_[gather->piece()],
                              std::span(to.data, to.bytes), UnitOf(*gather, sizes_)};
  if (!Holds(from, {buffer.outer, buffer.piece})) return WrongSize("a gather");
  return communicator_.AllGather(gather->over(), buffer);
}

absl::Status Executor::Run(const plan::ReduceScatter* scatter) {
  const Allocation& from = buffers_[scatter->from()];
  const Allocation& to = buffers_[scatter->to()];
  const ScatteredBuffer buffer{{from.data, from.bytes, scatter->dtype(), scatter->reduction()},
                               sizes_[scatter->outer()],
                               sizes_[scatter->piece()],
                               to.data,
                               UnitOf(*scatter, sizes_)};
  if (!Holds(to, {buffer.outer, buffer.piece})) return WrongSize("a reduce-scatter");
  return communicator_.ReduceScatter(scatter->over(), buffer);
}

absl::Status Executor::Run(const plan::Halo* halo) {
  const Allocation& from = buffers_[halo->from()];
  const Allocation& to = buffers_[halo->to()];
  const HaloBuffer buffer{from.data,
                          to.data,
                          sizes_[halo->outer()],
                          sizes_[halo->rows()],
                          sizes_[halo->unit()],
                          sizes_[halo->start()],
                          sizes_[halo->stride()],
                          sizes_[halo->count()]};
  const int64_t own_rows = EvenCount(buffer.rows, place_.Along(halo->over()));
  if (!Holds(from, {buffer.outer, own_rows, buffer.unit}) ||
      !Holds(to, {buffer.outer, buffer.count, buffer.unit})) {
    return WrongSize("a halo");
  }
  return communicator_.Halo(halo->over(), buffer);
}

absl::Status Executor::Run(const plan::AllToAll* exchange) {
  const Allocation& from = buffers_[exchange->from()];
  const Allocation& to = buffers_[exchange->to()];
  const AllToAllBuffer buffer{from.data, to.data, sizes_[exchange->rows()],
                              sizes_[exchange->columns()], sizes_[exchange->unit()]};
  const RankPlace place = place_.Along(exchange->over());
  if (!Holds(from, {buffer.rows, EvenCount(buffer.columns, place), buffer.unit}) ||
      !Holds(to, {EvenCount(buffer.rows, place), buffer.columns, buffer.unit})) {
    return WrongSize("an all-to-all");
  }
  return communicator_.AllToAll(exchange->over(), buffer);
}

absl::Status Executor::Run(const plan::Send* send) {
  const Allocation& buffer = buffers_[send->buffer()];
  const Lane lane{place_.Along(plan::MeshAxis::Pipeline).rank, static_cast<int>(send->stage()),
                  send->early()};
  Allocation& copy = sends_.Add(lane, loops_.empty() ? PendingSends::kOutsideLoop : loops_[0].trip);
  LOCKSTEP_ASSIGN_OR_RETURN(copy, allocator_.Allocate(buffer.bytes));
  LOCKSTEP_RETURN_IF_ERROR(device_.Copy(buffer.data, copy.data, copy.bytes));
  return communicator_.Send(lane, std::span(copy.data, copy.bytes));
}

absl::Status Executor::Run(const plan::Receive* receive) {
  const Allocation& buffer = buffers_[receive->buffer()];
  const Lane lane{static_cast<int>(receive->stage()), place_.Along(plan::MeshAxis::Pipeline).rank,
                  receive->early()};
  return communicator_.Receive(lane, std::span(buffer.data, buffer.bytes));
}

absl::Status Executor::FinishSend(Lane lane, Allocation& copy) {
  LOCKSTEP_RETURN_IF_ERROR(communicator_.FinishSend(lane));
  allocator_.Free(copy);
  return absl::OkStatus();
}

absl::Status Executor::FinishSendsBefore(int64_t trip) {
  return sends_.FinishBefore(trip, std::bind_front(&Executor::FinishSend, this));
}

absl::Status Executor::FinishAllSends() {
  return sends_.FinishAll(std::bind_front(&Executor::FinishSend, this));
}

void Executor::DropSends() {
  const auto drop = [this](Lane, Allocation& copy) {
    allocator_.Free(copy);
    return absl::OkStatus();
  };
  sends_.FinishAll(drop).IgnoreError();
}

}  // namespace lockstep::runtime
