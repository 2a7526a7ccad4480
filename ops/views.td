// Ops that renumber elements, and the ops that steer aliasing and gradients through them.

include "ops/core/interfaces.td"

class ViewPrimitive<string mnemonic, list<string> optional, list<Trait> traits = []>
    : Primitive<mnemonic, [Implements<View, optional>, Implements<Differentiable>,
                           Implements<Shardable>, Implements<Simplifiable>] # traits>;

def TransposeOp : ViewPrimitive<"transpose", ["writeBack", "permutesAxes", "torchName"]> {
  let summary = "Axis i of the result is axis order[i] of the operand";
  let arguments = (ins Tensor:$operand, DenseI64ArrayAttr:$order);
}

def ReshapeOp : ViewPrimitive<"reshape", ["writeBack", "regroupsAxes"], [Implements<AliasRule>]> {
  let summary = "The same elements in row-major order, in the result's shape";
  let description = [{
    Until views are legalised it is PyTorch's `reshape`, which shares memory when the strides allow,
    or with `alias` its `view`, which must. With `diagonal` it merges the last two axes for a slice to
    take their diagonal, and shares memory whatever the strides.
  }];
  let arguments = (ins Tensor:$operand, UnitAttr:$alias, UnitAttr:$diagonal);
}

def BroadcastOp : ViewPrimitive<"broadcast", ["repeatsElements", "writeBack", "addsAxes", "torchName"]> {
  let summary = "Repeats the operand along `axes`, which only the result has";
  let arguments = (ins Tensor:$operand, DenseI64ArrayAttr:$axes);
}

def SliceOp : ViewPrimitive<"slice", ["writeBack", "dropsElements", "torchName"],
                            [Implements<Canonicalizable>, Implements<Divisible>]> {
  let summary = "Element i along `axis` is the operand's start + i*step";
  let arguments = (ins Tensor:$operand, IntAttr:$axis, SizeAttr:$start, IntAttr:$step);
}

def WindowsOp : ViewPrimitive<"windows", ["repeatsElements", "writeBack", "dropsElements", "torchName"]> {
  let summary = "Sliding windows along `axis`; a new last axis runs through each";
  let arguments = (ins Tensor:$operand, IntAttr:$axis, IntAttr:$size, IntAttr:$step,
                       IntAttr:$dilation);
}

def DetachOp : Primitive<"detach", [Implements<View, ["writeBack", "stopsGradient"]>,
                                    Implements<Differentiable>, Implements<Composite>]> {
  let summary = "A view through which no gradient flows";
  let arguments = (ins Tensor:$operand);
}

def StraightThroughOp : Primitive<"straight_through", [Implements<Differentiable>,
                                                       Implements<Composite>]> {
  let summary = "Equals `value`, but its gradient goes to `path`";
  let arguments = (ins Tensor:$value, Tensor:$path);
}

def OptimizationBarrierOp : Primitive<"optimization_barrier", [Identity, Implements<View>,
                                                               Implements<Shardable>]> {
  let summary = "Its operand. What is computed from it is not shared with what was computed before";
  let arguments = (ins Tensor:$operand);
}

def CopyOp : Primitive<"copy", [Identity, MovesElements, Implements<Differentiable>,
                                Implements<Elemental>, Implements<AliasRule>]> {
  let summary = "A tensor with memory of its own, whose axes lie in `order`, or else row-major";
  let description = [{
    With `if_needed` it is PyTorch's `contiguous`, which does not copy at sizes where the operand lies
    so already. With `unsure`, PyTorch may lay the tensor out in another order than export recorded.
  }];
  let arguments = (ins Tensor:$operand, OptionalAttr<DenseI64ArrayAttr>:$order, UnitAttr:$if_needed,
                       UnitAttr:$unsure);
}
