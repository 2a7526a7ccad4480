// The frame of a step: what goes in, what persists, what comes out and what must hold.

include "ops/core/interfaces.td"

def ProgramOp : GraphOp<"program", [NoTerminator, SingleBlock, NoRegionArguments, IsolatedFromAbove]> {
  let summary = "One step. `stage` is the last pass that ran, and `weights` a file of first values";
  let description = [{
    With `round`, it is a part of a step over several batches; see accumulate.cc. It is `unguarded` if
    its updates could not be made to depend on its checks; see guard_updates.cc. Once a pipeline is cut,
    the module has one program for each `pipeline_stage`, in order.
  }];
  let arguments = (ins OptionalAttr<StrAttr>:$stage, OptionalAttr<StrAttr>:$recipe,
                       OptionalAttr<StrAttr>:$weights, OptionalAttr<IntAttr>:$round,
                       UnitAttr:$unguarded, OptionalAttr<IntAttr>:$pipeline_stage);
  let regions = (region SizedRegion<1>:$region);
  let hasRegionVerifier = 1;
}

// An op that cannot stand in a loop.
class StepOp<string mnemonic, list<Trait> traits = []>
    : GraphOp<mnemonic, [HasParent<"ProgramOp">] # traits>;

def InputOp : StepOp<"input"> {
  let summary = "A tensor of the batch. `whole` is its shape once its type is one rank's part";
  let description = "The extents of the `ragged` axes may differ among ranks.";
  let arguments = (ins StrAttr:$name, OptionalAttr<IntAttr>:$batch_axis,
                       OptionalAttr<DenseI64ArrayAttr>:$ragged,
                       OptionalAttr<ShapeAttr>:$whole);
  let results = (outs Tensor:$result);
  let hasVerifier = 1;
}

def StateOp : StepOp<"state"> {
  let summary = "A tensor that outlives the step, as it is when the step begins";
  let description = [{
    Tied tensors have several names. The first value is `init` everywhere, or else the tensor of
    that name in the program's weights. A state with `whole`, its real shape, is a vector of its
    elements that is cut evenly among the ranks. The recipe's `ema` covers one that is `averaged`,
    even if this program does not change it.

    One that is `divided`, again its real shape, is seen as [any, `rows`, `inner`], and each rank of the
    tensor axis has a share of the rows. That comes before the other cut. In a pipeline, only its
    `stage` holds it, if it has one.
  }];
  let arguments = (ins
    StrArrayAttr:$names,
    OneOf<["parameter", "buffer", "constant", "optimizer", "hyperparameter", "step", "seed"]>:$kind,
    UnitAttr:$trainable, OptionalAttr<TypedAttrInterface>:$init,
    OptionalAttr<ShapeAttr>:$whole, UnitAttr:$averaged, OptionalAttr<ShapeAttr>:$divided,
    OptionalAttr<IntAttr>:$rows, OptionalAttr<IntAttr>:$inner, OptionalAttr<IntAttr>:$stage);
  let results = (outs Tensor:$result);
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    TensorType wholeType() {
      return getType().with(getDivided().value_or(getWhole().value_or(Shape(getType().getShape()))));
    }
    // Records that a rank holds only its share of a tensor with this real shape.
    void setDivision(const Shape& shape, int64_t rows, int64_t inner);
    llvm::StringRef firstName() { return llvm::cast<mlir::StringAttr>(getNames()[0]).getValue(); }
  }];
}

def OutputOp : StepOp<"output"> {
  let summary = "A result of the step. In training the first is the loss";
  let description = "A training plan gives only its scalar outputs, and those that are `kept`.";
  let arguments = (ins Tensor:$value, StrAttr:$name, OptionalAttr<IntAttr>:$batch_axis,
                       OptionalAttr<ShapeAttr>:$whole, UnitAttr:$kept);
}

def UpdateOp : StepOp<"update", [Implements<Shaped>]> {
  let summary = "The value that a state has when the step ends";
  let arguments = (ins Tensor:$state, Tensor:$value);
  let hasVerifier = 1;
}

def GradientOp : StepOp<"gradient", [Implements<Shaped>]> {
  let summary = "Hands the loss's gradient for a parameter to the optimiser";
  let description = "Where the boolean scalar `reached` is false, PyTorch would have no gradient.";
  let arguments = (ins Tensor:$state, Tensor:$value, Optional<Tensor>:$reached);
  let hasVerifier = 1;
}

def WriteOp : GraphOp<"write", [Implements<Shaped>]> {
  let summary = "Stores `value` in the memory of `target`, as every view of that memory then sees";
  let arguments = (ins Tensor:$target, Tensor:$value);
}

def IfTrainingOp : Primitive<"if_training"> {
  let summary = "The first operand in a training plan, the second in an evaluation plan";
  let arguments = (ins Tensor:$training, Tensor:$evaluation);
}

def RequireOp : GraphOp<"require"> {
  let summary = "A condition on sizes, checked on the whole batch before any state changes";
  let description = "With `training`, an evaluation plan leaves it out.";
  let arguments = (ins ConditionAttr:$condition, StrAttr:$reason, UnitAttr:$training);
}

def ReadSizeOp : GraphOp<"read_size", [MayFail, Implements<Shaped>, Implements<DefinesSize>]> {
  let summary = "Defines a size symbol as the value of a scalar, for the ops after this one";
  let description = "If there is a `bound`, the value lies between 0 and that.";
  let arguments = (ins Tensor:$value, StrAttr:$symbol, OptionalAttr<SizeAttr>:$bound);
}

def GuardOp : GraphOp<"guard", [MayFail, Implements<Shaped>]> {
  let summary = "The step ends here, with nothing changed, unless the scalar is `expected`";
  let description = "It stands for the model's branch with this `number`, of which one side was traced.";
  let arguments = (ins Tensor:$value, IntAttr:$expected, IntAttr:$number);
}

def CommitOp : StepOp<"commit"> {
  let summary = "All checks come before this point, and all writes to state after it";
  let description = "If `guarded`, those writes change nothing once a check has failed.";
  let arguments = (ins UnitAttr:$guarded);
}

def KeepOp : GraphOp<"keep"> {
  let summary = "Has its operand computed although nothing reads it, for the sake of its checks";
  let description = "With `barrier`, no later work joins a kernel that comes before this op.";
  let arguments = (ins Tensor:$value, UnitAttr:$barrier);
}

def NoteOp : StepOp<"note"> {
  let summary = "Something that a pass decided about this op's source line, for `inspect` to show";
  let arguments = (ins StrAttr:$text);
}

def FreeOp : GraphOp<"free"> {
  let summary = "Returns the operand's buffer to the allocator";
  let arguments = (ins Tensor:$value);
}
