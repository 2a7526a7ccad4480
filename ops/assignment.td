// Set matching, as in DETR.

include "ops/core/interfaces.td"

def AssignOp : Primitive<"assign", [MayFail, Implements<Shardable>]> {
  let summary = "For each row, the query of each of its first `count` targets, at the least cost";
  let description = [{
    `cost` is [rows, targets, queries], and no query is used twice. The other targets get 0. The step
    fails if a row has no such assignment.
  }];
  let arguments = (ins Tensor:$cost, Tensor:$count);
}
