// Ops that pick elements by the values of another tensor.

include "ops/core/interfaces.td"

def GatherOp : Primitive<"gather", [MovesElements, Implements<Differentiable>, Implements<Shardable>,
                                    Implements<Elemental, ["readsPerElement"]>,
                                    Implements<Tunable>, Implements<Divisible>]> {
  let summary = "result[b..., p..., m..., q...] = operand[b..., p..., index[b..., m...], q...]";
  let description = [{
    There are `batch` axes b, and `axis` is the one that is indexed. An index out of range gives 0;
    ls.check makes that an error.
  }];
  let arguments = (ins Tensor:$operand, Tensor:$index, IntAttr:$axis, IntAttr:$batch);
}

def ScatterOp : Primitive<"scatter", [UpdatesOperands, Implements<Differentiable>,
                                      Implements<Shardable>, Implements<Sequential>,
                                      Implements<Tunable>, Implements<Divisible>]> {
  let summary = "The transpose of gather: puts `updates` into `base`, in order";
  let description = [{
    An update is combined with what is there by `kind`, or without one replaces it. An index out of
    range is skipped. With `distinct`, no other occurs twice in a row of the batch axes.
  }];
  let arguments = (ins Tensor:$base, Tensor:$index, Tensor:$updates, IntAttr:$axis, IntAttr:$batch,
                       OptionalAttr<ReductionAttr>:$kind, UnitAttr:$distinct);
}

def ScatterRunsOp : Primitive<"scatter_runs", [UpdatesOperands, Implements<Sequential>,
                                               Implements<Absorbing>]> {
  let summary = "A round of ls.scatter, in which each place of `base` gets at most one run of updates";
  let description = [{
    `index`, `counts` and `order` are [b..., m]. Place index[i] gets the updates whose numbers are the
    counts[i] elements of `order` from i on.
  }];
  let arguments = (ins Tensor:$base, Tensor:$index, Tensor:$counts, Tensor:$order, Tensor:$updates,
                       IntAttr:$axis, IntAttr:$batch, OptionalAttr<ReductionAttr>:$kind);
}

def CountOp : GraphOp<"count", [MayFail, Implements<Shaped>, Implements<Shardable>,
                                Implements<DefinesSize>, Implements<Partitionable>]> {
  let summary = "Defines a size symbol as the number of true elements in a vector";
  let arguments = (ins Tensor:$mask, StrAttr:$symbol);
}

class MaskPrimitive<string mnemonic>
    : Primitive<mnemonic, [MovesElements, Implements<Differentiable>, Implements<Shardable>,
                           Implements<Composite>]> {
  let arguments = (ins Tensor:$operand, Tensor:$mask);
}

def CompressOp : MaskPrimitive<"compress"> {
  let summary = "The rows of the operand where the mask is true; ls.count gives their number";
}

def SpreadOp : MaskPrimitive<"spread"> {
  let summary = "The transpose of compress: the operand's rows where the mask is true, else zeros";
}
