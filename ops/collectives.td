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
  let arguments = (ins Tensor:$operand);
}

def ReduceScatterOp : Primitive<"reduce_scatter"> {
  let summary = "A partial tensor becomes split. Once partitioned, [outer, all] to [outer, piece]";
  let arguments = (ins Tensor:$operand, ReductionAttr:$kind);
}

def ShardOp : Primitive<"shard"> {
  let summary = "Each rank keeps its own rows of a replicated tensor. Nothing is sent";
  let arguments = (ins Tensor:$operand);
}
