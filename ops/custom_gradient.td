// A gradient that the user wrote. Its ops stand in the forward pass, where they read an
// ls.incoming_gradient, until `differentiate` moves them.

include "ops/core/interfaces.td"

def IncomingGradientOp : Primitive<"incoming_gradient"> {
  let summary = "Stands for the gradient of a result of ls.custom_gradient, shaped like the operand";
  let arguments = (ins Tensor:$like);
}

def CustomGradientOp : Primitive<"custom_gradient", [Implements<JointlyDifferentiable>]> {
  let summary = "Equals its values, but gives each of its inputs the gradient that goes with it";
  let description = [{
    The operands are a value for each result, then an ls.incoming_gradient for each, then the inputs,
    and then their gradients.
  }];
  let arguments = (ins Variadic<Tensor>:$parts);
  let results = (outs Variadic<Tensor>:$outputs);
  let extraClassDeclaration = [{
    size_t inputCount() { return getNumOperands() / 2 - getNumResults(); }
    ::mlir::OperandRange values() { return getParts().take_front(getNumResults()); }
    ::mlir::OperandRange incoming() { return getParts().slice(getNumResults(), getNumResults()); }
    ::mlir::OperandRange inputs() { return getParts().slice(2 * size_t{getNumResults()}, inputCount()); }
    ::mlir::OperandRange outgoing() { return getParts().take_back(inputCount()); }
  }];
}
