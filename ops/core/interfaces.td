// What passes may ask of an op.
//
// A pass knows these interfaces and traits, and not the primitives behind them. It builds
// primitives through their families' functions. The only classes that it sees are those that give
// a program its structure: program.td, control_flow.td, collectives.td, mesh.td, precision.td and
// fusion.td.

#ifndef OPS_CORE_INTERFACES_TD
#define OPS_CORE_INTERFACES_TD

include "ops/core/base.td"

class GraphInterface<string name> : OpInterface<name> {
  let cppNamespace = "::lockstep";
}

// A method that answers no unless the op says otherwise.
class Question<string text, string name>
    : InterfaceMethod<text, "bool", name, (ins), "", "return false;">;

def Shaped : GraphInterface<"Shaped"> {
  let methods = [InterfaceMethod<
    "Gives the result types, and states what the operands' sizes must satisfy.",
    "void", "inferShapes", (ins "ShapeInference&":$s)>];
  let verify = [{ return ::lockstep::verifyShapes($_op); }];
  let verifyWithRegions = 1;
}

def Differentiable : GraphInterface<"Differentiable"> {
  let description = "The gradient rule of an op with one result.";
  let methods = [InterfaceMethod<
    "The gradient of an operand, given `g`, that of the result. Null if none flows.",
    "::lockstep::Tensor", "gradient", (ins "Builder&":$b, "unsigned":$operand, "Tensor":$g)>];
  let verify = [{
    static_assert(ConcreteOp::template hasTrait<::mlir::OpTrait::OneResult>(),
                  "an op with several results is JointlyDifferentiable");
    return ::mlir::success();
  }];
}

def JointlyDifferentiable : GraphInterface<"JointlyDifferentiable"> {
  let description = "The gradient rule of an op with any number of results.";
  let methods = [InterfaceMethod<
    "The gradient of each operand that is `wanted`, given that of each result. A null one is zero.",
    "::llvm::SmallVector<::lockstep::Tensor>", "gradients",
    (ins "Builder&":$b, "::llvm::ArrayRef<Tensor>":$g, "::llvm::ArrayRef<bool>":$wanted)>];
}

def Shardable : GraphInterface<"Shardable"> {
  let methods = [InterfaceMethod<
    "Which axes may be divided among ranks. Without a rule, an op needs whole tensors.",
    "::lockstep::ShardingRule", "shardingRule">];
}

def Partitionable : GraphInterface<"Partitionable"> {
  let description = "An op that, as one rank sees it, is not just the same op on that rank's parts.";
  let methods = [InterfaceMethod<
    "Writes what one rank does in its place, and returns the results.",
    "::llvm::SmallVector<::lockstep::Tensor>", "partition", (ins "Builder&":$b, "PlacedTypes":$placed)>];
}

def Divisible : GraphInterface<"Divisible"> {
  let description = "The same, for an op that is split along a factor with a limit in its rule.";
  let methods = [InterfaceMethod<
    "Changes the op to what one rank does, and returns null. Or returns what replaces its result.",
    "::lockstep::Tensor", "divide", (ins "Builder&":$b, "PlacedTypes":$placed)>];
}

// A pattern that starts at this op. It may change the op, or redirect uses to new ops. It erases
// nothing: the pass removes what has become unused.
class RewriteInterface<string name, string method, string when> : GraphInterface<name> {
  let methods = [InterfaceMethod<
    when, "void", method, (ins "Builder&":$b, "const RewriteOptions&":$options)>];
}
def Configurable : RewriteInterface<"Configurable", "configure",
  "Applies the recipe, while tensors still share memory as they do in PyTorch.">;
def Canonicalizable : RewriteInterface<"Canonicalizable", "canonicalize",
  "Puts the forward pass into the form that has the best gradient.">;
def Tunable : RewriteInterface<"Tunable", "tune",
  "Puts one rank's program into the form that the target runs fastest.">;
def Absorbing : RewriteInterface<"Absorbing", "absorb",
  "Does away with a kernel beside it that would only read its tensors again.">;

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
    Question<"Whether an element of the operand may appear more than once.", "repeatsElements">,
    Question<"Whether an element of the operand may not appear at all.", "dropsElements">,
    Question<"Whether it only puts the axes in another order.", "permutesAxes">,
    Question<"Whether it only merges and splits axes, keeping the row-major order.", "regroupsAxes">,
    Question<"Whether it only adds axes along which nothing changes.", "addsAxes">,
    Question<"Whether no gradient flows through it.", "stopsGradient">,
    InterfaceMethod<
      "What PyTorch's users call it, if it can leave axes apart in memory.",
      "::llvm::StringRef", "torchName", (ins), "", "return {};">,
  ];
}

def AliasRule : GraphInterface<"AliasRule"> {
  let description = [{
    An op for which PyTorch's use of memory is not the usual one, in which a view always shares its
    operand's and any other result is a new row-major tensor.
  }];
  let methods = [InterfaceMethod<
    "Is asked once. The op may then drop the attributes that served only this.",
    "::lockstep::Aliasing", "inferAliasing", (ins "Builder&":$b, "const AliasQuery&":$operand)>];
}

def AxisWise : GraphInterface<"AxisWise"> {
  let description = "An op whose operands and result have the same axes, in whichever order.";
  let methods = [InterfaceMethod<
    "Mends the attributes after axis i has become axis places[i].",
    "void", "renumberAxes", (ins "::llvm::ArrayRef<int64_t>":$places), "", "return;">];
}

def LayoutRule : GraphInterface<"LayoutRule"> {
  let methods = [InterfaceMethod<
    "The result, computed in the order in which the operands lie. Null if that is no gain.",
    "::lockstep::Tensor", "followLayout", (ins "Builder&":$b)>];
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
    Question<"Whether it asks its operand for an element even where it needs none.", "padsOperand">,
  ];
}

def Reduces : GraphInterface<"Reduces"> {
  let description = "An op that combines its operand's elements along axes, in any order.";
  let methods = [
    InterfaceMethod<"In ascending order.", "::llvm::ArrayRef<int64_t>", "reducedAxes">,
    InterfaceMethod<"How two elements combine.", "::lockstep::Reduction", "reduction">,
    InterfaceMethod<
      "If there is one, the result keeps the axis, and each run of this many elements gives one.",
      "::std::optional<int64_t>", "blockSize">,
  ];
}

def Sequential : GraphInterface<"Sequential"> {
  let description = "An op that is a kernel of its own, because its elements depend on each other.";
  let methods = [InterfaceMethod<
    "Emits the loops that write the result.", "void", "emitKernel", (ins "Emitter&":$e)>];
}

def LibraryCall : GraphInterface<"LibraryCall"> {
  let description = [{
    An op for a library, which can read some views without a copy. It takes half precision, and
    accumulates in float32 by itself.
  }];
  let methods = [
    InterfaceMethod<
      "Whether an operand may lie so in its buffer.", "bool", "acceptsStrides",
      (ins "unsigned":$operand, "const Size&":$offset, "::llvm::ArrayRef<Size>":$strides)>,
    InterfaceMethod<
      "Whether the target's library lacks it in float32.",
      "bool", "requiresHalf", (ins "const Target&":$target), "", "return false;">,
    InterfaceMethod<
      "Whether an operand stays float32 when the others are half precision.",
      "bool", "staysWide", (ins "unsigned":$operand), "", "return false;">,
  ];
}

def Checking : GraphInterface<"Checking"> {
  let description = "An op whose kernel reports bad elements, through Emitter::check.";
  let methods = [
    InterfaceMethod<
      "A boolean scalar: whether it reports any.", "::lockstep::Tensor", "fails", (ins "Builder&":$b)>,
    InterfaceMethod<
      "What the message needs: `what`, `lower` and `upper`, and perhaps `inputs` or `message`.",
      "::mlir::DictionaryAttr", "describeFault">,
  ];
  let verify = [{
    static_assert(ConcreteOp::template hasTrait<MayFail>() &&
                  ConcreteOp::template hasTrait<ComputedOnce>());
    return ::mlir::success();
  }];
}

def Random : GraphInterface<"Random"> {
  let description = "An op that draws random numbers. They are a pure function of its operands.";
  let methods = [InterfaceMethod<
    "The int64 operand by which its draws differ from one step to the next, if it has one.",
    "::mlir::OpOperand*", "stepOperand">];
}

def DefinesSize : GraphInterface<"DefinesSize"> {
  let description = "An op that defines a size from its operand. No op that mentions it may move above.";
  let methods = [InterfaceMethod<"The symbol's name.", "::llvm::StringRef", "definedSize", (ins), "",
                                 "return $_op.getSymbol();">];
}

def InPlace : GraphInterface<"InPlace"> {
  let description = "A command whose results may take over its operands' buffers. It has `reuses`.";
  let methods = [
    InterfaceMethod<
      "The pairs that may share a buffer, best first.",
      "::lockstep::ResultOperandPairs", "mayShare", (ins), "", [{
        ResultOperandPairs pairs;
        for (int64_t i = 0; i < $_op->getNumResults(); ++i) pairs.emplace_back(i, i);
        return pairs;
      }]>,
    InterfaceMethod<
      "For each result, the operand whose buffer it takes, or -1. Empty until buffers are planned.",
      "::llvm::ArrayRef<int64_t>", "reusedOperands", (ins), "",
      "return $_op.getReuses().value_or(::llvm::ArrayRef<int64_t>());">,
    InterfaceMethod<
      "Sets that.", "void", "reuseOperands", (ins "::llvm::ArrayRef<int64_t>":$operands), "",
      "$_op.setReuses(operands);">,
  ];
}

class GraphTrait<string name> : NativeOpTrait<name> {
  let cppNamespace = "::lockstep";
}
// Element i of the result depends only on element i of each operand.
def Pointwise : GraphTrait<"Pointwise">;
// Result i is made by changing operand i in place.
def UpdatesOperands : GraphTrait<"UpdatesOperands">;
// Each element must be computed exactly once, so the op is never inlined into its users.
def ComputedOnce : GraphTrait<"ComputedOnce">;
// The step may fail at this op, through the data or through another rank. No state changes before it.
def MayFail : GraphTrait<"MayFail">;
// All ranks must run the op together.
def Communicates : GraphTrait<"Communicates">;
// The result depends on which rows of the batch are together.
def DependsOnLocalRows : GraphTrait<"DependsOnLocalRows">;
// The result equals the operand. The op is there only to steer memory or sharing.
def Identity : GraphTrait<"Identity">;

// How an op stands to half precision. One with none of these traits stays float32 under autocast.
//
// Each float of the result is zero or one of the operands' own, so the op needs no arithmetic.
def MovesElements : GraphTrait<"MovesElements">;
// The op does arithmetic, but never has to round.
def Exact : GraphTrait<"Exact">;
// The result is the sum of the operands.
def Addition : GraphTrait<"Addition">;
// The result is the operand in another element type.
def Conversion : GraphTrait<"Conversion">;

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
