#include "runtime/executor/predict_memory.h"

#include <deque>
#include <functional>
#include <vector>
#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

using Action = AllocationTrace::Action;
using Event = AllocationTrace::Event;

// A pipeline's loop is cut short if it has more events than this. The peak in use stays exact,
// since it recurs in every trip. Only the reserve might still have grown.
constexpr int64_t kMostEvents = int64_t{1} << 26;

// Once the pipeline is full and this many trips have ended, what is in use only repeats itself.
constexpr int64_t kTripsToSettle = 3;

class Replay {
 public:
  Replay(const plan::Program& program, const AllocationTrace& trace, int64_t alignment)
      : program_(program),
        trace_(trace),
        regions_(alignment),
        allocator_(regions_),
        buffers_(program.buffers()->size()) {}

  absl::StatusOr<MemoryForecast> Run() {
    auto loop = trace_.loops.begin();
    for (const Event& event : trace_.events) {
      // The timeline begins with all that is held.
      if (event.action == Action::kHold) forecast_.timeline.clear();
      LOCKSTEP_RETURN_IF_ERROR(event.action == Action::kRunLoop ? RunLoop(*loop++) : Apply(event));
    }
    forecast_.stats = allocator_.stats();
    forecast_.bounded = trace_.bounded;
    return std::move(forecast_);
  }

 private:
  absl::Status Take(const Event& event, Allocation& block) {
    const MemoryStats before = allocator_.stats();
    LOCKSTEP_ASSIGN_OR_RETURN(block, allocator_.Allocate(event.bytes));
    now_[static_cast<size_t>(event.kind)] += allocator_.stats().in_use - before.in_use;
    if (allocator_.stats().in_use > before.peak_in_use) {
      forecast_.by_kind = now_;
      forecast_.peak_command = event.command;
    }
    if (recording_) forecast_.timeline.push_back({event.command, now_});
    return absl::OkStatus();
  }

  void Give(MemoryKind kind, Allocation& block) {
    const int64_t before = allocator_.stats().in_use;
    allocator_.Free(block);
    now_[static_cast<size_t>(kind)] -= before - allocator_.stats().in_use;
  }

  absl::Status FinishSend(Lane, Allocation& copy) {
    Give(MemoryKind::kActivations, copy);
    return absl::OkStatus();
  }

  absl::Status Apply(const Event& event, int64_t trip = PendingSends::kOutsideLoop) {
    Allocation block;
    switch (event.action) {
      case Action::kHold:
        return Take(event, block);
      case Action::kAllocate:
        return Take(event, buffers_[event.buffer]);
      case Action::kFree:
        Give(event.kind, buffers_[event.buffer]);
        break;
      case Action::kBorrow:
        LOCKSTEP_RETURN_IF_ERROR(Take(event, block));
        Give(event.kind, block);
        break;
      case Action::kSend: {
        const plan::Send& send = *program_.commands()->Get(event.command)->action_as_Send();
        const Lane lane{trace_.stage, static_cast<int>(send.stage()), send.early()};
        return Take(event, sends_.Add(lane, trip));
      }
      case Action::kFinishSends:
        return sends_.FinishAll(std::bind_front(&Replay::FinishSend, this));
      case Action::kRunLoop:
        break;
    }
    return absl::OkStatus();
  }

  absl::Status RunLoop(const AllocationTrace::Loop& loop) {
    const int64_t events = 1 + std::ssize(loop.other[0]) + std::ssize(loop.other[1]);
    const int64_t trips =
        std::min(loop.trips, loop.ahead + 2 * kTripsToSettle + kMostEvents / events);
    std::deque<Allocation> paused;  // the carried buffers of each trip in turn
    TripOrder order(trips, loop.ahead);
    while (const std::optional<TripOrder::Half> half = order.Next()) {
      const int64_t ended = half->second ? half->trip : half->trip - loop.ahead;
      recording_ = ended < kTripsToSettle || ended + loop.ahead + 1 >= trips;
      for (size_t i = 0; half->second && i < loop.carried.size(); ++i, paused.pop_front())
        buffers_[loop.carried[i]] = paused.front();
      const auto& halves = half->trip + 1 == trips ? loop.last : loop.other;
      for (const Event& event : halves[half->second ? 1 : 0])
        LOCKSTEP_RETURN_IF_ERROR(Apply(event, half->trip));
      if (half->second) {
        LOCKSTEP_RETURN_IF_ERROR(
            sends_.FinishBefore(half->trip, std::bind_front(&Replay::FinishSend, this)));
      } else {
        for (const uint32_t buffer : loop.carried)
          paused.push_back(std::exchange(buffers_[buffer], {}));
      }
    }
    return absl::OkStatus();
  }

  const plan::Program& program_;
  const AllocationTrace& trace_;
  DryRegions regions_;
  BinAllocator allocator_;
  std::vector<Allocation> buffers_;
  PendingSends sends_;
  std::array<int64_t, 5> now_{};
  bool recording_ = true;
  MemoryForecast forecast_;
};

}  // namespace

absl::StatusOr<MemoryForecast> ReplayAllocations(const plan::Program& program,
                                                 const AllocationTrace& trace, int64_t alignment) {
  return Replay(program, trace, alignment).Run();
}

absl::StatusOr<MemoryForecast> PredictMemory(const plan::Program& program,
                                             const MemoryQuestion& question, DeviceModel& device) {
  LOCKSTEP_ASSIGN_OR_RETURN(const AllocationTrace trace,
                            TraceAllocations(program, question, device));
  return ReplayAllocations(program, trace, device.alignment());
}

}  // namespace lockstep::runtime
