// The graph dialect: its type, its attributes and what all its ops have in common.

#ifndef OPS_CORE_BASE_TD
#define OPS_CORE_BASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/BuiltinAttributeInterfaces.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def GraphDialect : Dialect {
  let name = "ls";
  let summary = "One training step, as a graph of tensors with symbolic sizes";
  let cppNamespace = "::lockstep";
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
  let usePropertiesForAttributes = 0;
  let extraClassDeclaration = [{
    // Each op family adds itself; see ops/registry.h.
    using Dialect::addOperations;
  }];
}

def Tensor : TypeDef<GraphDialect, "Tensor"> {
  let mnemonic = "tensor";
  let summary = "tensor";
  let parameters = (ins
    "::mlir::Type":$element,
    TypeParameter<"Shape", "", "::llvm::ArrayRef<Size>">:$shape,
    "Placement":$placement);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static TensorType of(mlir::Type element, llvm::ArrayRef<Size> shape) {
      return get(element.getContext(), element, Shape(shape), {});
    }
    int64_t rank() const { return std::ssize(getShape()); }
    Size dim(int64_t axis) const { return getShape()[axis]; }
    Size elements() const { return product(getShape()); }
    Size bytes() const { return elements() * byteWidth(getElement()); }
    TensorType with(llvm::ArrayRef<Size> shape) const { return of(getElement(), shape); }
    TensorType with(mlir::Type element) const { return of(element, getShape()); }
    TensorType with(const Placement& placement) const {
      return get(getContext(), getElement(), Shape(getShape()), placement);
    }
  }];
}

class ValueAttr<string name, string keyword, string type>
    : AttrDef<GraphDialect, name> {
  let mnemonic = keyword;
  let summary = keyword;
  let parameters = (ins type:$value);
  let hasCustomAssemblyFormat = 1;
  let returnType = type;
  let convertFromStorage = "$_self.getValue()";
}
def SizeAttr : ValueAttr<"Size", "size", "Size">;
def ShapeAttr : ValueAttr<"Shape", "shape", "Shape">;
def ConditionAttr : ValueAttr<"Condition", "condition", "Condition">;

def IntAttr : TypedSignlessIntegerAttrBase<I64, "int64_t", "integer"> {
  let convertFromStorage = "$_self.getInt()";
}
class OneOf<list<string> words> : StringBasedAttr<
    CPred<"::llvm::isa<::mlir::StringAttr>($_self) && ::llvm::is_contained<::llvm::StringRef>({\""
          # !interleave(words, "\", \"") # "\"}, ::llvm::cast<::mlir::StringAttr>($_self).getValue())">,
    "one of " # !interleave(words, ", ")>;
def ReductionAttr : OneOf<["sum", "product", "max", "min"]>;
def ModelAxisAttr : OneOf<["tensor", "context"]>;

// All ops share the syntax of ops/core/syntax.h, and are made by a Builder.
class PlainOp<Dialect dialect, string mnemonic, list<Trait> traits>
    : Op<dialect, mnemonic, traits> {
  let hasCustomAssemblyFormat = 1;
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<
      (ins "::mlir::TypeRange":$types, "::mlir::ValueRange":$operands,
           "::llvm::ArrayRef<::mlir::NamedAttribute>":$attributes), [{
    $_state.addTypes(types);
    $_state.addOperands(operands);
    $_state.addAttributes(attributes);
  }]>];
  code definitions = "";
  let extraClassDefinition = [{
    ::mlir::ParseResult $cppClass::parse(::mlir::OpAsmParser& parser,
                                         ::mlir::OperationState& state) {
      return ::lockstep::parseOp(parser, state);
    }
    void $cppClass::print(::mlir::OpAsmPrinter& printer) { ::lockstep::printOp(printer, *this); }
  }] # definitions;
}

#endif  // OPS_CORE_BASE_TD
