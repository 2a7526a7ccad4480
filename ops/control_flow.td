// Ops with a body that runs several times.

include "ops/core/interfaces.td"

def LoopOp : GraphOp<"loop", [SingleBlock, UpdatesOperands, MayFail, Implements<InPlace>]> {
  let summary = "Runs its body once for each run of `step` out of `rows`, and so perhaps never";
  let description = [{
    The body's arguments start as the operands, and then are what the body last yielded. The results
    are their final values. In the body, the symbols `offset` and `count` say which rows.

    The body may read any value from before the loop, and may hold other loops. It may hold
    collectives if `rows` is the same on all ranks, here and in the loops around this one.
  }];
  let arguments = (ins Variadic<Tensor>:$initial, SizeAttr:$rows, IntAttr:$step, StrAttr:$offset,
                       StrAttr:$count, OptionalAttr<DenseI64ArrayAttr>:$reuses);
  let results = (outs Variadic<Tensor>:$finals);
  let regions = (region SizedRegion<1>:$region);
  let hasRegionVerifier = 1;
}

def YieldOp : GraphOp<"yield", [Pure, Terminator]> {
  let summary = "Ends the body of a loop or a fusion with its results";
  let description = "In a loop it also gives up the buffers of the body that it reads.";
  let arguments = (ins Variadic<Tensor>:$values);
}
