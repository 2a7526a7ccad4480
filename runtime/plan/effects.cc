#include "runtime/plan/effects.h"

#include "runtime/plan/stages.h"

namespace lockstep::runtime {
namespace {

void AddWrittenBuffers(const plan::Program& program, CommandRange stage,
                       std::set<uint32_t>& written) {
  bool committed = false;
  for (uint32_t at = stage.first; at < stage.end; ++at) {
    const plan::Command* command = program.commands()->Get(at);
    committed = committed || command->action_as_Commit() != nullptr;
    if (!committed) continue;
    if (const plan::Copy* copy = command->action_as_Copy()) written.insert(copy->to());
    if (const plan::AllGather* gather = command->action_as_AllGather())
      written.insert(gather->to());
    const plan::Launch* launch = command->action_as_Launch();
    if (launch == nullptr) continue;
    std::set<uint32_t> seen;
    for (const uint32_t buffer : *launch->buffers()) {
      if (!seen.insert(buffer).second) written.insert(buffer);
    }
  }
}

}  // namespace

std::set<uint32_t> WrittenBuffers(const plan::Program& program) {
  std::set<uint32_t> written;
  for (int stage = 0; stage < CompiledMesh(program).pipeline; ++stage)
    AddWrittenBuffers(program, CommandsOfStage(program, stage), written);
  return written;
}

bool OpensBody(const plan::Command& command) {
  return command.action_as_Repeat() || command.action_as_Scan() || command.action_as_While() ||
         command.action_as_Branch();
}

uint32_t EndOfBody(const plan::Program& program, uint32_t first) {
  int depth = 0;
  for (uint32_t at = first + 1;; ++at) {
    const plan::Command& command = *program.commands()->Get(at);
    if (depth == 0 && (command.action_as_End() || command.action_as_Otherwise())) return at;
    if (OpensBody(command)) ++depth;
    if (command.action_as_End()) --depth;
  }
}

}  // namespace lockstep::runtime
