// Work that is done more than once: for each micro-batch, or again for the backward pass.

include "ops/core/interfaces.td"

def RepeatOp : GraphOp<"repeat"> {
  let summary = "Runs the ops up to ls.end_repeat for each run of `step` out of `rows`, perhaps never";
  let description = [{
    The symbols `offset` and `count` say which rows. Repeats do not nest, and only the results of
    their ls.carry ops may be used after them.
  }];
  let arguments = (ins SizeAttr:$rows, IntAttr:$step, StrAttr:$offset, StrAttr:$count);
}

def EndRepeatOp : GraphOp<"end_repeat">;

def AccumulatorOp : Primitive<"accumulator", [ComputedOnce, Implements<Elemental>]> {
  let summary = "Memory that starts as the identity of `kind`. `number` tells equal ones apart";
  let arguments = (ins ReductionAttr:$kind, IntAttr:$number);
}

def CarryOp : Primitive<"carry"> {
  let summary = "Stores `value` in the accumulator for the next round. It is that memory at the end";
  let arguments = (ins Tensor:$accumulator, Tensor:$value);
}

def AgainOp : Primitive<"again", [Implements<View>, Implements<Shardable>]> {
  let summary = "Its operand. What is computed from it is not shared with what was computed before";
  let arguments = (ins Tensor:$operand);
}
