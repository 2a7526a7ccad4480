#include "runtime/executor/pipeline.h"

#include <set>

#include "runtime/plan/effects.h"
#include "runtime/plan/stages.h"

namespace lockstep::runtime {

std::optional<PipelineLoop> PipelineLoopAt(const plan::Program& program, uint32_t first) {
  const auto& commands = *program.commands();
  if (commands.Get(first)->action_as_Repeat() == nullptr) return std::nullopt;
  PipelineLoop loop{.end = EndOfBody(program, first)};
  bool passes_tensors = false;
  for (uint32_t at = first + 1; at < loop.end; ++at) {
    const plan::Command& command = *commands.Get(at);
    passes_tensors = passes_tensors || command.action_as_Send() || command.action_as_Receive();
    if (command.action_as_Turn()) loop.turn = at;
  }
  if (!loop.turn) return passes_tensors ? std::optional(loop) : std::nullopt;

  std::set<uint32_t> live;
  for (uint32_t at = first + 1; at < *loop.turn; ++at) {
    if (const auto* allocate = commands.Get(at)->action_as_Allocate())
      live.insert(allocate->buffer());
    if (const auto* free = commands.Get(at)->action_as_Free()) live.erase(free->buffer());
  }
  loop.carried.assign(live.begin(), live.end());
  return loop;
}

std::vector<Lane> LanesOf(const plan::Program& program) {
  std::set<Lane> lanes;
  for (int stage = 0; stage < CompiledMesh(program).pipeline; ++stage) {
    const CommandRange range = CommandsOfStage(program, stage);
    for (uint32_t at = range.first; at < range.end; ++at) {
      if (const plan::Send* send = program.commands()->Get(at)->action_as_Send())
        lanes.insert({stage, static_cast<int>(send->stage()), send->early()});
    }
  }
  return {lanes.begin(), lanes.end()};
}

Allocation& PendingSends::Add(Lane lane, int64_t trip) {
  return lanes_[lane].emplace_back(Send{.trip = trip}).copy;
}

absl::Status PendingSends::FinishBefore(int64_t trip, Finish finish) {
  for (auto& [lane, sends] : lanes_) {
    while (std::ranges::any_of(sends, [&](const Send& send) { return send.trip < trip; })) {
      LOCKSTEP_RETURN_IF_ERROR(finish(lane, sends.front().copy));
      sends.pop_front();
    }
  }
  return absl::OkStatus();
}

absl::Status PendingSends::FinishAll(Finish finish) {
  for (auto& [lane, sends] : lanes_) {
    for (; !sends.empty(); sends.pop_front())
      LOCKSTEP_RETURN_IF_ERROR(finish(lane, sends.front().copy));
  }
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
