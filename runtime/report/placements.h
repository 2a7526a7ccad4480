// How states and devices lie on the mesh, in words.

#ifndef RUNTIME_REPORT_PLACEMENTS_H_
#define RUNTIME_REPORT_PLACEMENTS_H_

#include <string>

#include "runtime/plan/mesh.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// Such as "replicated", "sharded", "split on axis 1 in units of 64" or "stage 2".
std::string PlacementOf(const plan::State& state, plan::MeshAxis axis);

// Such as "data 1, pipeline 0, tensor 3", for the axes that have several ranks.
std::string DescribePlace(const MeshPlace& place);

// The sections of `lockstep inspect`. The first is empty for a program without a mesh.
std::string DescribeMesh(const plan::Program& program, const MeshShape& mesh);
std::string DescribeNotes(const plan::Program& program);

}  // namespace lockstep::runtime

#endif  // RUNTIME_REPORT_PLACEMENTS_H_
