// The mesh that a verified program was compiled for, and each stage's part of its commands.

#ifndef RUNTIME_PLAN_STAGES_H_
#define RUNTIME_PLAN_STAGES_H_

#include <cstdint>
#include <string>

#include "runtime/plan/mesh.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// Of a replica's three axes, so that its ranks can be counted in an int.
inline constexpr int kLongestAxis = 1024;

// Whether the program is divided along the axis. Every program is, along Data.
bool HasAxis(const plan::Program& program, plan::MeshAxis axis);

// Whether it has any other.
bool HasMesh(const plan::Program& program);

// One replica, with the sizes that the program was compiled for.
MeshShape CompiledMesh(const plan::Program& program);

// Such as "tensor".
std::string NameOf(plan::MeshAxis axis);

// Such as "tensor=2,pipeline=4": the axes of one replica that have several ranks, or "none".
std::string FormatReplica(const MeshShape& mesh);

// The commands [first, end).
struct CommandRange {
  uint32_t first = 0;
  uint32_t end = 0;
};

// A program without a pipeline is one stage, which every rank runs.
CommandRange CommandsOfStage(const plan::Program& program, int stage);

inline CommandRange CommandsOfRank(const plan::Program& program, const MeshPlace& place) {
  return CommandsOfStage(program, place.Along(plan::MeshAxis::Pipeline).rank);
}

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_STAGES_H_
