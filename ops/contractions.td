// Sums of products, which go to the vendor libraries. Their patterns are in patterns/.

include "ops/core/interfaces.td"

def MatMulOp : Primitive<"matmul", [Implements<Differentiable>, Implements<Shardable>,
    Implements<LibraryCall>, Implements<Canonicalizable>, Implements<Tunable>,
    Implements<LayoutRule>]> {
  let summary = "[batch..., m, k] times [batch..., k, n]";
  let description = "Once partitioned it may also add a `bias` to each row, and then apply `relu`.";
  let arguments = (ins Tensor:$lhs, Tensor:$rhs, Optional<Tensor>:$bias, UnitAttr:$relu);
}

def ConvolutionOp : Primitive<"convolution", [Implements<Differentiable>, Implements<Shardable>,
    Implements<LibraryCall>, Implements<Tunable>]> {
  let summary = "A cross-correlation, or one of its two transposes";
  let description = [{
    A convolution relates an input [batch, places..., channels], a filter [output channels,
    channels / groups, window...] and an output [batch, places..., output channels]. The op `makes`
    one of the three from the other two, which are its operands in that order. With `channels_last`,
    the filter's second axis comes last.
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
