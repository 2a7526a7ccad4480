// What passes may ask of an op. A pass knows these interfaces, not the primitives behind them.

#ifndef OPS_CORE_INTERFACES_TD
#define OPS_CORE_INTERFACES_TD

include "ops/core/base.td"

class GraphInterface<string name> : OpInterface<name> {
  let cppNamespace = "::lockstep";
}

def Shaped : GraphInterface<"Shaped"> {
  let methods = [InterfaceMethod<
    "Gives the result types, and states what the operands' sizes must satisfy.",
    "void", "inferShapes", (ins "ShapeInference&":$s)>];
  let verify = [{ return ::lockstep::verifyShapes($_op); }];
  let verifyWithRegions = 1;
}

def Differentiable : GraphInterface<"Differentiable"> {
  let methods = [InterfaceMethod<
    "The gradient of an operand, given `g`, that of the first result. Null if none flows.",
    "::lockstep::Tensor", "gradient", (ins "Builder&":$b, "unsigned":$operand, "Tensor":$g)>];
}

def Shardable : GraphInterface<"Shardable"> {
  let methods = [InterfaceMethod<
    "Which axes may be divided among ranks. Without a rule, an op needs whole tensors.",
    "::lockstep::ShardingRule", "shardingRule">];
}

def Simplifiable : GraphInterface<"Simplifiable"> {
  let methods = [InterfaceMethod<
    "Something simpler that equals the result, or null.",
    "::lockstep::Tensor", "simplify", (ins "Builder&":$b)>];
}

def Composite : GraphInterface<"Composite"> {
  let description = "An op that stays whole only while that helps, as it does its gradient.";
  let methods = [InterfaceMethod<
    "The results in terms of other ops.",
    "::llvm::SmallVector<::lockstep::Tensor>", "decompose", (ins "Builder&":$b)>];
}

def View : GraphInterface<"View"> {
  let description = "An op that only renumbers the elements of its operand, and shares its memory.";
  let methods = [
    InterfaceMethod<
      "Where the result's element at `index` is in the operand.",
      "::lockstep::Shape", "sourceIndex", (ins "::llvm::ArrayRef<Size>":$index)>,
    InterfaceMethod<
      "`base` after `written` is stored through this view of it. Null if elements overlap.",
      "::lockstep::Tensor", "writeBack", (ins "Builder&":$b, "Tensor":$base, "Tensor":$written), "",
      "return {};">,
    InterfaceMethod<
      "Whether an element of the operand may appear more than once.",
      "bool", "repeatsElements", (ins), "", "return false;">,
  ];
}

def Elemental : GraphInterface<"Elemental"> {
  let description = "An op of which any one element can be computed alone, so that it fuses.";
  let methods = [
    InterfaceMethod<
      "Emits the scalar code for the element at `index`.",
      "::mlir::Value", "emitElement", (ins "Emitter&":$e, "::llvm::ArrayRef<Size>":$index)>,
    InterfaceMethod<
      "About how many additions one element costs.",
      "int64_t", "elementCost", (ins), "", "return 1;">,
    InterfaceMethod<
      "How many times, about, each element of an operand is asked for.",
      "int64_t", "readsPerElement", (ins), "", "return 1;">,
  ];
}

def Sequential : GraphInterface<"Sequential"> {
  let description = "An op that is a kernel of its own, because its elements depend on each other.";
  let methods = [InterfaceMethod<
    "Emits the loops that write the result.", "void", "emitKernel", (ins "Emitter&":$e)>];
}

def LibraryCall : GraphInterface<"LibraryCall"> {
  let description = "An op for a library that can read some views without a copy.";
  let methods = [InterfaceMethod<
    "Whether an operand may lie so in its buffer.",
    "bool", "acceptsStrides", (ins "unsigned":$operand, "const Size&":$offset, "::llvm::ArrayRef<Size>":$strides)>];
}

class GraphTrait<string name> : NativeOpTrait<name> {
  let cppNamespace = "::lockstep";
}
// Element i of the result depends only on element i of each operand.
def Pointwise : GraphTrait<"Pointwise">;
// Operands and result have one rank, and the op treats all axes alike except its `axis`, if any.
def AxisWise : GraphTrait<"AxisWise">;
// Result i is made by changing operand i in place.
def UpdatesOperands : GraphTrait<"UpdatesOperands">;
// Each element must be computed exactly once, so the op is never inlined into its users.
def ComputedOnce : GraphTrait<"ComputedOnce">;

class Implements<OpInterface interface, list<string> optional = []>
    : DeclareOpInterfaceMethods<interface, optional>;

class GraphOp<string mnemonic, list<Trait> traits = []>
    : PlainOp<GraphDialect, mnemonic, traits>;

// An op that computes tensors and does nothing else.
class Primitive<string mnemonic, list<Trait> traits = []>
    : GraphOp<mnemonic, [Pure, Implements<Shaped>] # traits> {
  let results = (outs Tensor:$result);
}

#endif  // OPS_CORE_INTERFACES_TD
