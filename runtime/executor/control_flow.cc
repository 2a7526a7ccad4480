// The executor's loops and branches.
//
// A scan moves no data where it can help it. For one trip, a slice's buffer points into its stack,
// so the body's commands are the same in every trip and no size changes.
//
// Nor does a trip that pauses at a Turn: its buffers change hands, to a frame and back.

#include "runtime/base/status.h"
#include "runtime/executor/executor.h"
#include "runtime/plan/effects.h"

namespace lockstep::runtime {

void Executor::FindJumps() {
  jumps_.resize(instructions_.size());
  for (uint32_t at = commands_.first; at < commands_.end; ++at) {
    const plan::Command& command = *program_.commands()->Get(at);
    if (OpensBody(command) || command.action_as_Otherwise()) jumps_[at] = EndOfBody(program_, at);
    if (std::optional<PipelineLoop> loop = PipelineLoopAt(program_, at))
      pipelines_[at] = *std::move(loop);
  }
}

absl::StatusOr<bool> Executor::ReadPredicate(uint32_t buffer) {
  std::byte value{};
  if (buffers_[buffer].bytes < 1) return absl::InternalError("the plan's predicate is empty");
  LOCKSTEP_RETURN_IF_ERROR(device_.Download(buffers_[buffer].data, std::span(&value, 1)));
  return value != std::byte{0};
}

absl::Status Executor::Run(const plan::Branch* branch) {
  LOCKSTEP_ASSIGN_OR_RETURN(const bool taken, ReadPredicate(branch->buffer()));
  if (!taken) next_ = jumps_[next_ - 1] + 1;
  return absl::OkStatus();
}

absl::Status Executor::Run(const plan::Otherwise*) {
  next_ = jumps_[next_ - 1] + 1;
  return absl::OkStatus();
}

absl::Status Executor::Run(const plan::Scan* scan) {
  for (const auto* slices : {scan->reads(), scan->writes()}) {
    for (const plan::Slice* slice : *slices) {
      int64_t bytes = 0;
      if (__builtin_mul_overflow(buffers_[slice->buffer()].bytes, sizes_[scan->length()], &bytes) ||
          bytes != buffers_[slice->stack()].bytes)
        return absl::InternalError("the plan's stack does not have the size of its slices");
    }
  }
  return StartLoop();
}

absl::Status Executor::StartLoop() {
  OpenLoop& loop = loops_.emplace_back(OpenLoop{.first = next_ - 1});
  if (const plan::Scan* scan = program_.commands()->Get(loop.first)->action_as_Scan()) {
    loop.length = sizes_[scan->length()];
    for (const auto* slices : {scan->reads(), scan->writes()}) {
      for (const plan::Slice* slice : *slices)
        loop.redirected.emplace_back(slice->buffer(), buffers_[slice->buffer()].data);
    }
  }
  if (const auto found = pipelines_.find(loop.first); found != pipelines_.end()) {
    loop.pipeline = &found->second;
    const plan::Repeat& repeat = *program_.commands()->Get(loop.first)->action_as_Repeat();
    LOCKSTEP_ASSIGN_OR_RETURN(const int64_t trips, sizes_.CountTrips(repeat));
    if (loop.pipeline->turn) loop.order.emplace(trips, repeat.ahead());
  }
  return NextTrip();
}

absl::Status Executor::Run(const plan::Turn*) {
  const std::vector<uint32_t>& carried = loops_.back().pipeline->carried;
  Frame& frame =
      paused_.emplace_back(Frame{std::vector<Allocation>(carried.size()), sizes_.symbols()});
  for (size_t i = 0; i < carried.size(); ++i) std::swap(frame.carried[i], buffers_[carried[i]]);
  return NextTrip();
}

absl::Status Executor::ResumeTrip() {
  const PipelineLoop& loop = *loops_.back().pipeline;
  const Frame frame = std::move(paused_.front());
  paused_.pop_front();
  for (size_t i = 0; i < loop.carried.size(); ++i) buffers_[loop.carried[i]] = frame.carried[i];
  next_ = *loop.turn + 1;
  return sizes_.Restore(frame.symbols);
}

absl::Status Executor::Run(const plan::End*) {
  const bool ends_branch = loops_.empty() || jumps_[loops_.back().first] != next_ - 1;
  if (ends_branch) return absl::OkStatus();
  OpenLoop& loop = loops_.back();
  if (const plan::Scan* scan = program_.commands()->Get(loop.first)->action_as_Scan())
    LOCKSTEP_RETURN_IF_ERROR(LeaveSlices(*scan));
  if (loop.pipeline != nullptr) LOCKSTEP_RETURN_IF_ERROR(FinishSendsBefore(loop.trip));
  ++loop.trip;
  return NextTrip();
}

absl::Status Executor::NextTrip() {
  OpenLoop& loop = loops_.back();
  if (const auto half = loop.order ? loop.order->Next() : std::nullopt) {
    loop.trip = half->trip;
    if (half->second) return ResumeTrip();
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const bool entered, EnterTrip(*program_.commands()->Get(loop.first)));
  next_ = (entered ? loop.first : jumps_[loop.first]) + 1;
  if (entered) return absl::OkStatus();
  if (loop.pipeline != nullptr) LOCKSTEP_RETURN_IF_ERROR(FinishAllSends());
  LeaveLoop();
  return absl::OkStatus();
}

absl::StatusOr<bool> Executor::EnterTrip(const plan::Command& command) {
  const OpenLoop& loop = loops_.back();
  if (const plan::Repeat* repeat = command.action_as_Repeat())
    return sizes_.EnterRepeat(*repeat, loop.trip * sizes_[repeat->step()]);
  if (const plan::While* tested = command.action_as_While()) return ReadPredicate(tested->buffer());
  if (loop.trip >= loop.length) return false;
  LOCKSTEP_RETURN_IF_ERROR(EnterSlices(*command.action_as_Scan()));
  return true;
}

void Executor::LeaveLoop() {
  for (const auto [buffer, own] : loops_.back().redirected) buffers_[buffer].data = own;
  loops_.pop_back();
}

std::byte* Executor::PartOf(const plan::Scan& scan, const plan::Slice& slice) const {
  const OpenLoop& loop = loops_.back();
  const int64_t part = scan.reverse() ? loop.length - 1 - loop.trip : loop.trip;
  return buffers_[slice.stack()].data + part * buffers_[slice.buffer()].bytes;
}

// A GPU's kernels and libraries need their buffers aligned, so there a part may have to be copied.
bool Executor::UsesInPlace(const plan::Slice& slice) const {
  return !device_.asynchronous() || buffers_[slice.buffer()].bytes % device_.alignment() == 0;
}

absl::Status Executor::EnterSlices(const plan::Scan& scan) {
  const bool last = loops_.back().trip + 1 == loops_.back().length;
  absl::InlinedVector<std::span<const std::byte>, 16> next;
  for (const auto* slices : {scan.reads(), scan.writes()}) {
    for (const plan::Slice* slice : *slices) {
      Allocation& buffer = buffers_[slice->buffer()];
      if (UsesInPlace(*slice)) {
        buffer.data = PartOf(scan, *slice);
        if (!last)
          next.emplace_back(buffer.data + (scan.reverse() ? -1 : 1) * buffer.bytes, buffer.bytes);
      } else if (slices == scan.reads()) {
        LOCKSTEP_RETURN_IF_ERROR(device_.Copy(PartOf(scan, *slice), buffer.data, buffer.bytes));
      }
    }
  }
  device_.Expect(next);
  return absl::OkStatus();
}

absl::Status Executor::LeaveSlices(const plan::Scan& scan) {
  for (const plan::Slice* slice : *scan.writes()) {
    const Allocation& buffer = buffers_[slice->buffer()];
    if (!UsesInPlace(*slice))
      LOCKSTEP_RETURN_IF_ERROR(device_.Copy(buffer.data, PartOf(scan, *slice), buffer.bytes));
  }
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
