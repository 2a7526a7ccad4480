// The rules of plan.fbs that FlatBuffers cannot check: indices and enums are in range, sizes refer
// backwards, buffers are allocated before use and freed once, nothing that can fail follows the one
// Commit and no visible write to a state precedes it, and initial values lie inside the file. In a
// pipeline, each stage obeys them by itself, and uses only the states that it holds.
//
// What depends on the values of sizes is left to the executor. Kernels are trusted.

#ifndef RUNTIME_PLAN_VERIFY_H_
#define RUNTIME_PLAN_VERIFY_H_

#include <cstdint>

#include "absl/status/status.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// `program` must have passed FlatBuffers' own verifier.
absl::Status VerifyProgram(const plan::Program& program, int64_t weights_bytes);

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_VERIFY_H_
