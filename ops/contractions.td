// Sums of products, which go to the vendor libraries. Their patterns are in patterns/.

include "ops/core/interfaces.td"

def MatMulOp : Primitive<"matmul", [Implements<Differentiable>, Implements<Shardable>,
    Implements<LibraryCall>, Implements<Canonicalizable>, Implements<Tunable>,
    Implements<Absorbing>, Implements<LayoutRule>]> {
  let summary = "[batch..., m, k] times [batch..., k, n]";
  let description = "Once partitioned it may also add a `bias` to each row, and then apply `relu`.";
  let arguments = (ins Tensor:$lhs, Tensor:$rhs, Optional<Tensor>:$bias, UnitAttr:$relu);
}

def FusedMatMulOp : Primitive<"fused_matmul", [Implements<LibraryCall>,
                                               Implements<InPlace, ["mayShare"]>]> {
  let summary = "[m, k] times [k, n] in half precision, and an `epilogue`";
  let description = [{
    | epilogue | `more` | results |
    | none | | the product |
    | add | an addend, and perhaps a bias | the sum of them all |
    | gelu | a bias | GELU of the product with its bias, and that before GELU |
    | gelu_gradient | x | the product times GELU's slope at x |
    | sums_of_lhs, sums_of_rhs | | the product, and that operand's sums along k |

    With `wide`, which `add` needs, `more` and the results are float32.
  }];
  let arguments = (ins Tensor:$lhs, Tensor:$rhs, Variadic<Tensor>:$more,
      OneOf<["none", "add", "gelu", "gelu_gradient", "sums_of_lhs", "sums_of_rhs"]>:$epilogue,
      UnitAttr:$wide, OptionalAttr<DenseI64ArrayAttr>:$reuses);
  let results = (outs Variadic<Tensor>:$outputs);
}

def PackedMatMulOp : Primitive<"packed_matmul", [Implements<LibraryCall>]> {
  let summary = "[m, k] times [k, n] in float32, plus a `bias`, where `rhs` lies as the routines read it";
  let description = "That is as [strips, k, width], each a run of columns. Zeros fill the last.";
  let arguments = (ins Tensor:$lhs, Tensor:$rhs, Optional<Tensor>:$bias);
}

def ConvolutionOp : Primitive<"convolution", [Implements<Differentiable>, Implements<Shardable>,
    Implements<LibraryCall>, Implements<Tunable>, Implements<Divisible>]> {
  let summary = "A cross-correlation, or one of its two transposes";
  let description = [{
    A convolution relates an input [batch, places..., channels], a filter [output channels,
    channels / groups, window...] and an output [batch, places..., output channels]. The op `makes`
    one of the three from the other two, which are its operands in that order. With `channels_last`,
    the filter's second axis comes last. With 0 `groups`, there are as many as the channels imply.
  }];
  let arguments = (ins Tensor:$first, Tensor:$second, OneOf<["input", "filter", "output"]>:$makes,
                       DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$padding,
                       DenseI64ArrayAttr:$dilations, IntAttr:$groups, UnitAttr:$channels_last);
  let extraClassDeclaration = [{
    // The input, the filter and the output, one of which is the result.
    std::array<mlir::Value, 3> tensors();
    // As [output channels, channels / groups, window...], however it lies.
    Shape filterShape();
  }];
}
