// What ranks exchange along the axes of the mesh that divide the model; see mesh.td.

#ifndef OPS_MESH_H_
#define OPS_MESH_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/mesh.h.inc"

namespace lockstep {

void addMeshOps(GraphDialect& dialect);

// The axis among whose ranks a collective is.
MeshAxis meshAxisOf(mlir::Operation* collective);

// Each of these is what one rank does to change a placement. Its operand is that rank's part, and
// the types are the placed ones.
Tensor keepShare(const Tensor& whole, TensorType split);
Tensor gatherShares(const Tensor& part, TensorType split, std::optional<int64_t> copy = {});
Tensor reduceOver(const Tensor& part, MeshAxis over, Reduction reduction);
Tensor reduceToShare(const Tensor& part, TensorType split, Reduction reduction);
// The two are split on different axes, and neither is folded.
Tensor swapShares(const Tensor& part, TensorType from, TensorType to);

// Where this rank's elements lie along the split axis of the whole, as int64.
Tensor placesOf(Builder& b, TensorType split);

// For a tensor whose rows are the elements of its split axis, the `count` from start + rank*stride.
Tensor halo(const Tensor& part, const Placement& split, const Size& start, const Size& stride,
            const Size& count);
// This rank's share of a tensor that is split as `to`, and is the other one from `start` on.
Tensor shiftShares(const Tensor& part, const Placement& from, const Placement& to,
                   const Size& start);

// The rule of a slice of `count` elements from `start`, out of `extent`, and of its transpose.
ShardingRule partRule(int64_t rank, int64_t axis, const Size& start, int64_t step,
                      const Size& count, const Size& extent);

}  // namespace lockstep

#endif  // OPS_MESH_H_
