// What the importer tells `autocast`.

include "ops/core/interfaces.td"

def CastLikeOp : Primitive<"cast_like", [Implements<AliasRule>]> {
  let summary = "Its operand, rounded to half precision if autocast gives `like` that type";
  let description = [{
    It ends a layer that PyTorch computes in float32 but returns in the type of its input, as it does
    batch norm or the adding of a bias.
  }];
  let arguments = (ins Tensor:$operand, Tensor:$like);
}
