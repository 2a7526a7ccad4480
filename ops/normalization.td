// Normalisations. They stay whole until the gradient is taken, as theirs is far shorter than that
// of their parts.

include "ops/core/interfaces.td"

def SoftmaxOp : Primitive<"softmax", [Implements<Differentiable>, Implements<Composite>]> {
  let summary = "Softmax along `axis`, or its `log`. If `masked`, a row of -inf gives zeros, not NaN";
  let arguments = (ins Tensor:$operand, IntAttr:$axis, UnitAttr:$log, UnitAttr:$masked);
}

def NormalizeOp : Primitive<"normalize", [Implements<JointlyDifferentiable>, Implements<Composite>,
                                          Implements<Configurable>]> {
  let summary = "(x - mean) / sqrt(variance + epsilon) over `axes`, and those two statistics";
  let description = [{
    The variance is the biased one. No gradient flows through the statistics. If `local`, each rank
    normalises by its own rows, and the two results are the row-weighted means of the ranks'. The
    variance is then scaled so that this holds after Bessel's correction, each for its own count.
  }];
  let arguments = (ins Tensor:$operand, DenseI64ArrayAttr:$axes, F64Attr:$epsilon, UnitAttr:$local);
  let results = (outs Tensor:$result, Tensor:$mean, Tensor:$variance);
}

def LocalMeanOp : Primitive<"local_mean", [DependsOnLocalRows, Implements<Shardable>,
                                           Implements<Composite>]> {
  let summary = "The mean over `axes` of those rows of the operand that this rank has of `like`";
  let description = "If `bessel`, the sum is divided by one less than its count, but at least 1.";
  let arguments = (ins Tensor:$operand, Tensor:$like, DenseI64ArrayAttr:$axes, UnitAttr:$bessel);
}
