#include "runtime/executor/allocation_trace.h"

#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/executor/faults.h"
#include "runtime/executor/input_stage.h"
#include "runtime/executor/library_command.h"
#include "runtime/plan/effects.h"
#include "runtime/plan/share.h"

namespace lockstep::runtime {
namespace {

using Action = AllocationTrace::Action;
using Events = AllocationTrace::Events;

class Tracer {
 public:
  Tracer(const plan::Program& program, const MemoryQuestion& question, DeviceModel& device)
      : program_(program),
        question_(question),
        device_(device),
        commands_(CommandsOfRank(program, question.place)),
        sizes_(program, question.place),
        bytes_(program.buffers()->size()),
        at_(commands_.first) {}

  absl::StatusOr<AllocationTrace> Run() {
    LOCKSTEP_RETURN_IF_ERROR(sizes_.Bind(question_.symbols, question_.rows));
    trace_.stage = question_.place.Along(plan::MeshAxis::Pipeline).rank;
    Start();
    LOCKSTEP_RETURN_IF_ERROR(FollowRange(commands_.first, commands_.end));
    return std::move(trace_);
  }

 private:
  void Add(Action action, MemoryKind kind = MemoryKind::kActivations, int64_t bytes = 0) {
    events_->push_back({.action = action, .kind = kind, .command = at_, .bytes = bytes});
  }

  void AddForBuffer(Action action, uint32_t index) {
    const plan::Buffer& buffer = *program_.buffers()->Get(index);
    const MemoryKind kind = buffer.use() == plan::Use::Weight     ? MemoryKind::kWeights
                            : buffer.use() == plan::Use::Gradient ? MemoryKind::kGradients
                                                                  : MemoryKind::kActivations;
    if (action != Action::kFree) bytes_[index] = sizes_[buffer.bytes()];
    events_->push_back({action, kind, at_, index, bytes_[index]});
  }

  void Start() {
    if (question_.resident) Add(Action::kHold, MemoryKind::kWeights, *question_.resident);
    for (const plan::State* state : *program_.states()) {
      if (!IsInStage(*state, question_.place)) continue;
      const bool model = IsWeight(*state) || state->kind() == plan::StateKind::Constant;
      const int64_t bytes = bytes_[state->buffer()] = ShareOf(*state, question_.place).bytes();
      if (!question_.resident)
        Add(Action::kHold, model ? MemoryKind::kWeights : MemoryKind::kOptimizer, bytes);
    }
    if (!question_.resident) {
      Add(Action::kHold, MemoryKind::kWorkspace,
          std::ssize(FaultTable(program_, commands_).bytes()));
    }
    if (device_.asynchronous()) {
      Add(Action::kHold, MemoryKind::kActivations,
          std::max(question_.staging, StagingBytes(program_, sizes_, device_.alignment())));
    }
    for (const plan::Input* input : *program_.inputs())
      AddForBuffer(Action::kHold, input->buffer());
  }

  absl::Status FollowRange(uint32_t first, uint32_t end) {
    for (at_ = first; at_ < end; ++at_) {
      const plan::Command& command = *program_.commands()->Get(at_);
      if (const plan::Repeat* loop = command.action_as_Repeat()) {
        const std::optional<PipelineLoop> pipeline = PipelineLoopAt(program_, at_);
        LOCKSTEP_RETURN_IF_ERROR(pipeline ? FollowPipeline(*loop, *pipeline) : FollowLoop(*loop));
      } else if (const plan::Scan* scan = command.action_as_Scan()) {
        LOCKSTEP_RETURN_IF_ERROR(FollowTrips(sizes_[scan->length()]));
      } else if (command.action_as_While()) {
        trace_.bounded = true;
        LOCKSTEP_RETURN_IF_ERROR(FollowTrips(INT64_MAX));
      } else {
        // Both sides of a branch are followed, one after the other.
        trace_.bounded |= command.action_as_Branch() != nullptr;
        LOCKSTEP_RETURN_IF_ERROR(Follow(command));
      }
    }
    return absl::OkStatus();
  }

  // For a loop whose trips are alike. After two, the allocator has settled.
  absl::Status FollowTrips(int64_t trips) {
    const uint32_t first = at_ + 1;
    const uint32_t end = EndOfBody(program_, at_);
    for (int64_t trip = 0; trip < std::min<int64_t>(trips, 2); ++trip)
      LOCKSTEP_RETURN_IF_ERROR(FollowRange(first, end));
    at_ = end;
    return absl::OkStatus();
  }

  // Ends at the loop's last command.
  absl::Status FollowLoop(const plan::Repeat& loop) {
    const uint32_t first = at_ + 1;
    const uint32_t end = EndOfBody(program_, at_);
    for (int64_t done = 0;;) {
      LOCKSTEP_ASSIGN_OR_RETURN(const bool more, sizes_.EnterRepeat(loop, done));
      if (!more) break;
      LOCKSTEP_RETURN_IF_ERROR(FollowRange(first, end));
      // After two whole rounds, only the last can differ.
      const int64_t step = sizes_[loop.step()];
      done += step;
      if (step > 0 && done > step) done = std::max(done, (sizes_[loop.rows()] - 1) / step * step);
    }
    at_ = end;
    return absl::OkStatus();
  }

  // Its trips overlap, so the allocator need never settle. They are left for the replay to repeat.
  absl::Status FollowPipeline(const plan::Repeat& repeat, const PipelineLoop& pipeline) {
    Add(Action::kRunLoop);
    AllocationTrace::Loop loop{.ahead = pipeline.turn ? repeat.ahead() : 0,
                               .carried = pipeline.carried};
    LOCKSTEP_ASSIGN_OR_RETURN(loop.trips, sizes_.CountTrips(repeat));
    const uint32_t first = at_ + 1;
    const uint32_t turn = pipeline.turn.value_or(pipeline.end);
    const auto follow = [&](int64_t trip, std::array<Events, 2>& halves) -> absl::Status {
      LOCKSTEP_RETURN_IF_ERROR(sizes_.EnterRepeat(repeat, trip * sizes_[repeat.step()]).status());
      events_ = &halves.front();
      LOCKSTEP_RETURN_IF_ERROR(FollowRange(first, turn));
      events_ = &halves.back();
      return FollowRange(turn, pipeline.end);
    };
    if (loop.trips > 1) LOCKSTEP_RETURN_IF_ERROR(follow(0, loop.other));
    if (loop.trips > 0) LOCKSTEP_RETURN_IF_ERROR(follow(loop.trips - 1, loop.last));
    trace_.loops.push_back(std::move(loop));
    events_ = &trace_.events;
    at_ = pipeline.end;
    Add(Action::kFinishSends);
    return absl::OkStatus();
  }

  absl::Status Follow(const plan::Command& command) {
    if (const auto* start = command.action_as_Allocate())
      AddForBuffer(Action::kAllocate, start->buffer());
    if (const auto* end = command.action_as_Free()) AddForBuffer(Action::kFree, end->buffer());
    if (const auto* send = command.action_as_Send())
      Add(Action::kSend, MemoryKind::kActivations, bytes_[send->buffer()]);
    if (command.action_as_Commit()) Add(Action::kFinishSends);
    if (const plan::ReadSize* read = command.action_as_ReadSize()) {
      const int64_t given = question_.symbols[read->symbol()];
      trace_.bounded |= given == kAtBound;
      return sizes_.SetDataSymbol(read->symbol(), given != kAtBound   ? given
                                                  : read->bound() < 0 ? 0
                                                                      : sizes_[read->bound()]);
    }
    if (!LibraryCommand::Covers(command)) return absl::OkStatus();
    LibraryCommand call(command);
    LOCKSTEP_RETURN_IF_ERROR(call.Resolve(sizes_, device_));
    if (call.workspace_bytes() > 0)
      Add(Action::kBorrow, MemoryKind::kWorkspace, call.workspace_bytes());
    return absl::OkStatus();
  }

  const plan::Program& program_;
  const MemoryQuestion& question_;
  DeviceModel& device_;
  const CommandRange commands_;
  Sizes sizes_;
  std::vector<int64_t> bytes_;  // of each buffer, when it was last allocated
  uint32_t at_;
  AllocationTrace trace_;
  Events* events_ = &trace_.events;
};

}  // namespace

uint64_t AllocationTrace::Fingerprint() const {
  Checksum checksum;
  const auto add = [&](std::initializer_list<int64_t> words) {
    checksum.Add(std::as_bytes(std::span(words.begin(), words.size())));
  };
  const auto add_all = [&](const Events& list) {
    add({std::ssize(list)});
    for (const Event& event : list) add({event.command, event.bytes});
  };
  add({stage, bounded ? 1 : 0});
  add_all(events);
  for (const Loop& loop : loops) {
    add({loop.trips});
    for (const Events& half : loop.last) add_all(half);
    for (const Events& half : loop.other) add_all(half);
  }
  return checksum.value();
}

absl::StatusOr<AllocationTrace> TraceAllocations(const plan::Program& program,
                                                 const MemoryQuestion& question,
                                                 DeviceModel& device) {
  return Tracer(program, question, device).Run();
}

}  // namespace lockstep::runtime
