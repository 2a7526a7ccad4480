// Where a rank lies on the mesh of its job; see MeshAxis in plan.fbs.

#ifndef RUNTIME_PLAN_MESH_H_
#define RUNTIME_PLAN_MESH_H_

#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// A rank's place among some ranks.
struct RankPlace {
  int rank = 0;
  int ranks = 1;
};

// How many ranks lie along each axis.
struct MeshShape {
  int data = 1;
  int tensor = 1;
  int context = 1;
  int pipeline = 1;

  [[nodiscard]] int replica_ranks() const { return tensor * context * pipeline; }
  [[nodiscard]] int ranks() const { return data * replica_ranks(); }

  [[nodiscard]] int Extent(plan::MeshAxis axis) const {
    using enum plan::MeshAxis;
    return axis == Data ? data : axis == Tensor ? tensor : axis == Context ? context : pipeline;
  }
  // By how much the numbers of neighbours along the axis differ.
  [[nodiscard]] int Stride(plan::MeshAxis axis) const {
    using enum plan::MeshAxis;
    if (axis == Data) return replica_ranks();
    return axis == Tensor ? 1 : axis == Context ? tensor : tensor * context;
  }

  bool operator==(const MeshShape&) const = default;
};

struct MeshPlace {
  int rank = 0;  // in the whole job
  MeshShape mesh;

  // Its place in its group along the axis.
  [[nodiscard]] RankPlace Along(plan::MeshAxis axis) const {
    return {rank / mesh.Stride(axis) % mesh.Extent(axis), mesh.Extent(axis)};
  }
  // The job's number for the rank at `place` in that group.
  [[nodiscard]] int Peer(plan::MeshAxis axis, int place) const {
    return rank + (place - Along(axis).rank) * mesh.Stride(axis);
  }
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_MESH_H_
