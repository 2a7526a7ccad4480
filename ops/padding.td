// The transposes of the views that leave elements out or repeat them.

include "ops/core/interfaces.td"

def PadOp : Primitive<"pad", [MovesElements, Implements<AxisWise, ["renumberAxes"]>,
    Implements<Differentiable>, Implements<Shardable>, Implements<Simplifiable>,
    Implements<Elemental, ["padsOperand"]>, Implements<Divisible>]> {
  let summary = "The transpose of a slice: element i along `axis` goes to start + i*step, among zeros";
  let arguments = (ins Tensor:$operand, IntAttr:$axis, SizeAttr:$start, IntAttr:$step);
}

def FoldOp : Primitive<"fold", [Implements<Differentiable>, Implements<Shardable>,
                                Implements<Elemental, ["elementCost", "readsPerElement"]>]> {
  let summary = "The transpose of windows: adds up what the windows hold for each place";
  let arguments = (ins Tensor:$operand, IntAttr:$axis, IntAttr:$step, IntAttr:$dilation);
}

def PutOp : Primitive<"put", [UpdatesOperands, MovesElements, Implements<Sequential>]> {
  let summary = "`base` with `part` in place of its elements from `start` along `axis`";
  let arguments = (ins Tensor:$base, Tensor:$part, IntAttr:$axis, SizeAttr:$start);
}
