// The sizes that a run gives the axes of its plan's mesh.

#ifndef RUNTIME_SESSION_CHOOSE_MESH_H_
#define RUNTIME_SESSION_CHOOSE_MESH_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "runtime/plan/mesh.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// One replica. `sizes` is such as "tensor=3,context=2", and the axes that it leaves out have the
// sizes that the program was compiled for.
absl::StatusOr<MeshShape> ChooseMesh(const plan::Program& program, std::string_view sizes);

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_CHOOSE_MESH_H_
