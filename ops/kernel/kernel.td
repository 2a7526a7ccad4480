// The kernel dialect: a fusion as loops with a scalar body, still for any back end.
//
// Addresses and conditions are Sizes over the kernel's symbols: its parameters n0, n1, ..., the
// indices of the grid and of the loops, and computed values that kernel.bind names. Symbols that
// begin with `v` may be negative. Arithmetic is in the arith and math dialects.

include "ops/core/base.td"

def KernelDialect : Dialect {
  let name = "kernel";
  let cppNamespace = "::lockstep::kernel";
  let usePropertiesForAttributes = 0;
  let dependentDialects = ["::lockstep::GraphDialect", "::mlir::arith::ArithDialect",
                           "::mlir::math::MathDialect"];
}

class KernelOp<string mnemonic, list<Trait> traits = []> : PlainOp<KernelDialect, mnemonic, traits>;

def Scalar : AnyTypeOf<[AnySignlessInteger, F32, F64]>;

def FuncOp : KernelOp<"func", [IsolatedFromAbove, NoTerminator, SingleBlock, NoRegionArguments]> {
  let summary = "Runs its body once for each point of the grid, in any order";
  let description = [{
    The first `inputs` buffers are only read. `buffers` gives each one's element type. With `batch`,
    one launch runs it for up to that many sets of buffers and parameters.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, TypeArrayAttr:$buffers, IntAttr:$inputs,
                       ShapeAttr:$parameters, ShapeAttr:$indices, ShapeAttr:$extents, OptionalAttr<IntAttr>:$batch);
  let regions = (region SizedRegion<1>:$region);
  let hasRegionVerifier = 1;
}

def ReduceOp : KernelOp<"reduce", [SingleBlock, NoRegionArguments]> {
  let summary = "Combines what the body yields at each index, by `kinds`, in any fixed order";
  let arguments = (ins ShapeAttr:$indices, ShapeAttr:$extents,
                       TypedArrayAttrBase<ReductionAttr, "reductions">:$kinds,
                       TypeArrayAttr:$elements);
  let results = (outs Variadic<Scalar>:$totals);
  let regions = (region SizedRegion<1>:$region);
}

def LoopOp : KernelOp<"loop", [SingleBlock]> {
  let summary = "Runs the body at each index in row-major order, on what it yielded the time before";
  let arguments = (ins Variadic<Scalar>:$initial, ShapeAttr:$indices, ShapeAttr:$extents);
  let regions = (region SizedRegion<1>:$region);
}

def YieldOp : KernelOp<"yield", [Terminator, ParentOneOf<["ReduceOp", "LoopOp"]>]> {
  let arguments = (ins Variadic<Scalar>:$values);
  let hasVerifier = 1;
}

def LoadOp : KernelOp<"load", [Pure]> {
  let summary = "An element of a buffer; 0, without touching memory, unless `valid` holds";
  let arguments = (ins IntAttr:$buffer, SizeAttr:$at, OptionalAttr<ConditionAttr>:$valid);
  let results = (outs Scalar:$result);
}

def StoreOp : KernelOp<"store"> {
  let summary = "Writes an element of a buffer, if `valid` holds";
  let arguments = (ins Scalar:$value, IntAttr:$buffer, SizeAttr:$at,
                       OptionalAttr<ConditionAttr>:$valid);
}

def IndexOp : KernelOp<"index", [Pure]> {
  let summary = "The value of a size";
  let arguments = (ins SizeAttr:$value);
  let results = (outs I64:$result);
}

def GuardOp : KernelOp<"guard", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "The operand if `valid` holds, and otherwise 0";
  let arguments = (ins Scalar:$value, OptionalAttr<ConditionAttr>:$valid);
  let results = (outs Scalar:$result);
}

def BindOp : KernelOp<"bind"> {
  let summary = "Names a computed value, for the sizes of the ops after it";
  let arguments = (ins I64:$value, SizeAttr:$name);
}

def CheckOp : KernelOp<"check"> {
  let summary = "Records the operand as the fault of check number `slot`, unless `valid` holds";
  let arguments = (ins I64:$value, IntAttr:$slot, OptionalAttr<ConditionAttr>:$valid);
}
