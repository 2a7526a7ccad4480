// What the commands of a verified program do to its states.

#ifndef RUNTIME_PLAN_EFFECTS_H_
#define RUNTIME_PLAN_EFFECTS_H_

#include <cstdint>
#include <set>

#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// Among the states' buffers, those that a step writes. It does so after its Commit, by a copy, or
// by a kernel that has the buffer both as an operand and as a result.
std::set<uint32_t> WrittenBuffers(const plan::Program& program);

// The number of the EndRepeat that belongs to the Repeat with this number.
uint32_t EndOfRepeat(const plan::Program& program, uint32_t repeat);

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_EFFECTS_H_
