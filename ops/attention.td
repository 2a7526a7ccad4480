// Scaled dot-product attention.

include "ops/core/interfaces.td"

def AttentionOp : Primitive<"attention", [Implements<Configurable>]> {
  let summary = "softmax(scale * query @ key^T, masked) @ value, on [batch, heads, places, width]";
  let description = [{
    A boolean mask says which pairs count, and any other is added. It broadcasts. `configure` makes
    the op an ls.fused_attention or its parts.
  }];
  let arguments = (ins Tensor:$query, Tensor:$key, Tensor:$value, Optional<Tensor>:$mask,
      F64Attr:$scale, UnitAttr:$causal);
}

class FusedAttention<string mnemonic, list<Trait> traits = []>
    : Primitive<mnemonic, [Implements<Shardable>, Implements<LibraryCall, ["requiresHalf"]>] # traits>;

def FusedAttentionOp : FusedAttention<"fused_attention", [Implements<JointlyDifferentiable>]> {
  let summary = "The same by a library, which stores no scores, on [batch, places, heads, width]";
  let description = [{
    `bias` is [batch or 1, heads or 1, queries, keys]. Only in float32 may it hold -inf, or one row
    for all queries. `statistics` is float32 [batch, heads, queries], and serves only the gradient.
  }];
  let arguments = (ins Tensor:$query, Tensor:$key, Tensor:$value, Optional<Tensor>:$bias,
      F64Attr:$scale, UnitAttr:$causal);
  let results = (outs Tensor:$result, Tensor:$statistics);
}

def AttentionGradientOp : FusedAttention<"attention_gradient"> {
  let summary = "The gradients of query, key and value, from the `gradient` of ls.fused_attention";
  let arguments = (ins Tensor:$query, Tensor:$key, Tensor:$value, Tensor:$output, Tensor:$statistics,
      Tensor:$gradient, Optional<Tensor>:$bias, F64Attr:$scale, UnitAttr:$causal);
  let results = (outs Tensor:$ofQuery, Tensor:$ofKey, Tensor:$ofValue);
}
