// Scaled dot-product attention by a library, which stores no scores. patterns/written_attention.cc
// makes it from its parts.

include "ops/core/interfaces.td"

class FusedAttention<string mnemonic, dag tensors, list<Trait> traits = []>
    : Primitive<mnemonic, [Implements<Shardable>, Implements<Divisible>,
                           Implements<LibraryCall, ["requiresHalf", "staysWide"]>] # traits> {
  let arguments = !con((ins Tensor:$query, Tensor:$key, Tensor:$value), tensors,
      (ins Variadic<Tensor>:$masks, F64Attr:$scale, UnitAttr:$causal, UnitAttr:$spans,
           UnitAttr:$segments, OptionalAttr<F64Attr>:$dropout));
}

def FusedAttentionOp : FusedAttention<"fused_attention", (ins), [Implements<JointlyDifferentiable>]> {
  let summary = "softmax(scale * query @ key^T, masked) @ value, on [batch, places, heads, width]";
  let description = [{
    The keys and values may have fewer heads, each of which then serves a group of neighbours.
    `statistics` is float32 [batch, heads, queries]: the logarithm of each softmax's denominator. A
    query that sees no key gets zeros.

    `masks` has these in turn, as in the plan's schema:

    - perhaps a bias, [batch or 1, heads or 1, queries or 1, keys], in float32 or the queries' type;
    - with `spans`, int32 [batch, queries, 2];
    - with `segments`, int64 [batch, queries] and [batch, keys];
    - with `dropout`, the streams, int64 [batch].
  }];
  let results = (outs Tensor:$result, Tensor:$statistics);
}

def AttentionGradientOp : FusedAttention<"attention_gradient",
    (ins Tensor:$output, Tensor:$statistics, Tensor:$gradient), [Implements<Tunable>]> {
  let summary = "The gradients of query, key and value, from the `gradient` of ls.fused_attention";
  let description = "If there is only one result, it has the three joined along their heads.";
  let results = (outs Variadic<Tensor>:$parts);
}
