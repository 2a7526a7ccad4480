// Changes of placement.

include "ops/core/interfaces.td"

def ReshardOp : Primitive<"reshard"> {
  let summary = "The same tensor in the result's placement, by means not yet chosen";
  let arguments = (ins Tensor:$operand);
}

def AllReduceOp : Primitive<"all_reduce", [UpdatesOperands]> {
  let summary = "A bucket of partial tensors becomes replicated, each by its own of `kinds`";
  let arguments = (ins Variadic<Tensor>:$parts, TypedArrayAttrBase<ReductionAttr, "reductions">:$kinds);
  let results = (outs Variadic<Tensor>:$totals);
}

def AllGatherOp : Primitive<"all_gather"> {
  let summary = "A split tensor becomes replicated. Once partitioned, [outer, piece] to [outer, all]";
  let description = [{
    With `even`, the pieces are those of an even split. Gathers of one tensor that differ in `copy`
    are never shared.
  }];
  let arguments = (ins Tensor:$operand, UnitAttr:$even, OptionalAttr<IntAttr>:$copy);
}

def ReduceScatterOp : Primitive<"reduce_scatter"> {
  let summary = "A partial tensor becomes split. Once partitioned, [outer, all] to [outer, piece]";
  let arguments = (ins Tensor:$operand, ReductionAttr:$kind, UnitAttr:$even);
}

def ShardOp : Primitive<"shard"> {
  let summary = "Each rank keeps its own rows of a replicated tensor. Nothing is sent";
  let arguments = (ins Tensor:$operand);
}

def DisperseOp : Primitive<"disperse", [Implements<Simplifiable>]> {
  let summary = "Asks for a vector to be split evenly, so that each rank works on its own run";
  let arguments = (ins Tensor:$operand);
}

def CollectOp : Primitive<"collect"> {
  let summary = "Asks for a dispersed vector to be replicated again";
  let arguments = (ins Tensor:$operand);
}

def RegardOp : Primitive<"regard"> {
  let summary = "A placed tensor seen as one rank's part of it, or the reverse. Nothing is done";
  let arguments = (ins Tensor:$operand);
}
