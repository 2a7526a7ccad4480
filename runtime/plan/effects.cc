#include "runtime/plan/effects.h"

namespace lockstep::runtime {

std::set<uint32_t> WrittenBuffers(const plan::Program& program) {
  std::set<uint32_t> written;
  bool committed = false;
  for (const plan::Command* command : *program.commands()) {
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
  return written;
}

uint32_t EndOfRepeat(const plan::Program& program, uint32_t repeat) {
  int depth = 0;
  for (uint32_t at = repeat;; ++at) {
    const plan::Action action = program.commands()->Get(at)->action_type();
    if (action == plan::Action::Repeat) ++depth;
    if (action == plan::Action::EndRepeat && --depth == 0) return at;
  }
}

}  // namespace lockstep::runtime
