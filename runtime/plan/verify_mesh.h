// The rules of plan.fbs that concern the mesh as a whole. They are a part of VerifyProgram.

#ifndef RUNTIME_PLAN_VERIFY_MESH_H_
#define RUNTIME_PLAN_VERIFY_MESH_H_

#include "absl/status/status.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// The axes have possible sizes, and the stages divide the commands.
absl::Status VerifyMesh(const plan::Program& program);

// All stages have the same guards, and each Send meets a Receive between the same two of them.
// Otherwise a step could leave a stage waiting. Each stage must have been verified by itself.
absl::Status VerifyStagesAgree(const plan::Program& program);

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_VERIFY_MESH_H_
