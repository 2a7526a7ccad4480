// What ranks exchange along the axes of the mesh that divide the model.
//
// These ops appear once the program is as one rank of such an axis sees it. To the axes that are
// placed after that they are ordinary ops, with rules for sharding of their own.

include "ops/core/interfaces.td"

class MeshCollective<string mnemonic, dag more>
    : Primitive<mnemonic, [Communicates, MayFail, Implements<Shardable>]> {
  let arguments = !con((ins Tensor:$operand, ModelAxisAttr:$over), more);
}

def MeshAllGatherOp : MeshCollective<"mesh_all_gather", (ins IntAttr:$axis, OptionalAttr<IntAttr>:$copy)> {
  let summary = "Joins the ranks' shares of `axis`";
  let description = "Gathers of one tensor that differ in `copy` are never shared.";
}

def MeshReduceScatterOp : MeshCollective<"mesh_reduce_scatter", (ins IntAttr:$axis, ReductionAttr:$kind)> {
  let summary = "Combines the ranks' tensors, and gives each its share of `axis`";
}

def MeshAllReduceOp : MeshCollective<"mesh_all_reduce", (ins ReductionAttr:$kind)> {
  let summary = "Combines the ranks' tensors. It ends up in the bucket of an ls.all_reduce";
}

def AllToAllOp : MeshCollective<"all_to_all", (ins)> {
  let summary = "From [rows, a share of the columns, ...] to [a share of the rows, columns, ...]";
}

def HaloOp : MeshCollective<"halo", (ins IntAttr:$axis, SizeAttr:$rows, SizeAttr:$start, SizeAttr:$stride)> {
  let summary = "A window on the `rows` of `axis`, of which the operand is a share";
  let description = "That of rank r begins at start + r*stride. It has zeros beyond both ends.";
}

// A pipeline's stages wait for each other at these, so nothing moves or drops them.

def SendOp : GraphOp<"send", [MayFail]> {
  let summary = "Hands a tensor to another `stage`, without waiting for it";
  let description = "It is `early` if it stands before its loop's ls.turn, and so is its ls.receive.";
  let arguments = (ins Tensor:$value, IntAttr:$stage, UnitAttr:$early);
}

def ReceiveOp : GraphOp<"receive", [MayFail]> {
  let summary = "The next tensor that `stage` has sent";
  let arguments = (ins IntAttr:$stage, UnitAttr:$early);
  let results = (outs Tensor:$result);
}

def TurnOp : GraphOp<"turn", [MayFail]> {
  let summary = "A trip of the ls.loop around it pauses here, until `ahead` later ones have come so far";
  let arguments = (ins IntAttr:$ahead);
}
