#include "runtime/plan/verify_mesh.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "runtime/base/status.h"
#include "runtime/plan/access.h"
#include "runtime/plan/stages.h"

namespace lockstep::runtime {

absl::Status VerifyMesh(const plan::Program& program) {
  const plan::Mesh* mesh = program.mesh();
  if (mesh == nullptr) return absl::OkStatus();
  const std::span<const uint32_t> stages = SpanOf(mesh->stages());
  if (std::max<size_t>({mesh->tensor(), mesh->context(), stages.size()}) > size_t{kLongestAxis})
    return Invalid("its mesh has an axis of more than ", kLongestAxis, " ranks");
  if (!stages.empty() && (stages[0] != 0 || !std::ranges::is_sorted(stages) ||
                          stages.back() > program.commands()->size())) {
    return Invalid("its stages do not divide its commands in order");
  }
  return absl::OkStatus();
}

absl::Status VerifyStagesAgree(const plan::Program& program) {
  // By sender, receiver, whether they are early, and how many guards come before them.
  std::map<std::tuple<uint32_t, uint32_t, bool, size_t>, int64_t> unmatched;
  std::vector<std::pair<uint32_t, int64_t>> first_guards;
  for (int stage = 0; stage < CompiledMesh(program).pipeline; ++stage) {
    std::vector<std::pair<uint32_t, int64_t>> guards;
    const CommandRange range = CommandsOfStage(program, stage);
    for (uint32_t at = range.first; at < range.end; ++at) {
      const plan::Command& command = *program.commands()->Get(at);
      if (const plan::Guard* guard = command.action_as_Guard())
        guards.emplace_back(guard->number(), guard->expected());
      if (const plan::Send* send = command.action_as_Send())
        ++unmatched[{stage, send->stage(), send->early(), guards.size()}];
      if (const plan::Receive* receive = command.action_as_Receive())
        --unmatched[{receive->stage(), stage, receive->early(), guards.size()}];
    }
    if (stage == 0) first_guards = guards;
    if (guards != first_guards) return Invalid("stage ", stage, " has other guards than stage 0");
  }
  for (const auto& [lane, surplus] : unmatched) {
    if (surplus == 0) continue;
    const auto [from, to, early, guards] = lane;
    return Invalid("stage ", from, " sends ", surplus > 0 ? "more" : "fewer", early ? " early" : "",
                   " tensors than stage ", to, " receives",
                   first_guards.empty() ? "" : absl::StrCat(", after ", guards, " of its guards"));
  }
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
