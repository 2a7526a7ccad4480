// Changes of placement.

include "ops/core/interfaces.td"

class Collective<string mnemonic, list<Trait> traits>
    : Primitive<mnemonic, [Communicates, MayFail] # traits>;

def ReshardOp : Primitive<"reshard"> {
  let summary = "The same tensor in the result's placement, by means not yet chosen";
  let arguments = (ins Tensor:$operand);
}

def AllReduceOp : Collective<"all_reduce", [UpdatesOperands, Implements<InPlace>, Implements<Tunable>,
                                            Implements<Absorbing>]> {
  let summary = "A bucket of partial tensors becomes replicated, each by its own of `kinds`";
  let description = "Like the others here it is among the ranks of the data axis, unless it is `over` another.";
  let arguments = (ins Variadic<Tensor>:$parts, TypedArrayAttrBase<ReductionAttr, "reductions">:$kinds,
                       OptionalAttr<ModelAxisAttr>:$over,
                       OptionalAttr<DenseI64ArrayAttr>:$reuses);
  let results = (outs Variadic<Tensor>:$totals);
}

def AllGatherOp : Collective<"all_gather", [Implements<Partitionable>]> {
  let summary = "A split tensor becomes replicated. Once partitioned, [outer, piece] to [outer, all]";
  let description = [{
    With `even`, the pieces are those of an even split. Gathers of one tensor that differ in `copy`
    are never shared. With `fills`, the result goes straight into the state of that name.
  }];
  let arguments = (ins Tensor:$operand, UnitAttr:$even, OptionalAttr<IntAttr>:$copy,
                       OptionalAttr<StrAttr>:$fills);
}

def ReduceScatterOp : Collective<"reduce_scatter", [Implements<Partitionable>]> {
  let summary = "A partial tensor becomes split. Once partitioned, [outer, all] to [outer, piece]";
  let arguments = (ins Tensor:$operand, ReductionAttr:$kind, UnitAttr:$even);
}

def ShardOp : Primitive<"shard", [Implements<Partitionable>]> {
  let summary = "Each rank keeps its own rows of a replicated tensor. Nothing is sent";
  let arguments = (ins Tensor:$operand);
}

def ShardFlatOp : Primitive<"shard_flat", [Implements<Simplifiable>]> {
  let summary = "Asks for a vector to be split evenly, so that each rank works on its own shard";
  let arguments = (ins Tensor:$operand);
}

def UnshardFlatOp : Primitive<"unshard_flat"> {
  let summary = "Asks for such a vector to be replicated again";
  let arguments = (ins Tensor:$operand);
}

def DivideRowsOp : Primitive<"divide_rows"> {
  let summary = "Asks for a vector to be split as the batch is, if it has so much for each row";
  let description = "Work on rows that have met, as in a sort, is then divided among the ranks again.";
  let arguments = (ins Tensor:$operand);
}

def PlacementCastOp : Primitive<"placement_cast", [Implements<Partitionable>]> {
  let summary = "A placed tensor seen as one rank's part of it, or the reverse. Nothing is done";
  let arguments = (ins Tensor:$operand);
}
