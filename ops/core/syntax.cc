#include "ops/core/syntax.h"

#include "llvm/ADT/TypeSwitch.h"
#include "mlir/IR/Builders.h"
#include "ops/core/dialect.h"
#include "ops/core/size_syntax.h"

namespace lockstep {
namespace {

using mlir::failure;
using mlir::ParseResult;
using mlir::succeeded;
using mlir::success;
using Delimiter = mlir::AsmParser::Delimiter;

ParseResult parsePlacement(mlir::AsmParser& parser, const Shape& shape, Placement& placement) {
  const llvm::SMLoc where = parser.getCurrentLocation();
  if (succeeded(parser.parseOptionalKeyword("partial"))) {
    llvm::StringRef name;
    if (parser.parseLParen() || parser.parseKeyword(&name)) return failure();
    const std::optional<Reduction> reduction = parseReduction(name);
    if (!reduction) return parser.emitError(where, "expected sum, product, max or min");
    placement = Placement::partial(*reduction);
    return parser.parseRParen();
  }
  if (failed(parser.parseOptionalKeyword("split"))) return success();
  uint32_t axis = 0;
  if (parser.parseLParen() || parser.parseInteger(axis)) return failure();
  if (axis >= shape.size()) return parser.emitError(where, "there is no axis ") << axis;
  placement = Placement::split(axis, shape[axis]);
  if (succeeded(parser.parseOptionalComma()) &&
      (parseSize(parser, placement.rows) || parser.parseComma() ||
       parseSize(parser, placement.run))) {
    return failure();
  }
  if (parser.parseRParen()) return failure();
  placement.even = succeeded(parser.parseOptionalKeyword("even"));
  if (llvm::StringRef over; succeeded(parser.parseOptionalKeyword(&over, {"tensor", "context"}))) {
    placement.over = parseMeshAxis(over).value_or(MeshAxis::Data);
    placement.folded = succeeded(parser.parseOptionalKeyword("folded"));
  }
  return success();
}

// A scalar type, or a tensor type without its `!ls.tensor<...>`: f32[n, 8] split(0).
ParseResult parseBareType(mlir::AsmParser& parser, mlir::Type& type) {
  const llvm::SMLoc where = parser.getCurrentLocation();
  if (parser.parseType(type)) return failure();
  // The lexer stands on the next token, of which parseShape must see the bracket.
  if (*parser.getCurrentLocation().getPointer() != '[') return success();
  Shape shape;
  Placement placement;
  if (parseShape(parser, shape) || parsePlacement(parser, shape, placement)) return failure();
  type = parser.getChecked<TensorType>(where, parser.getContext(), type, shape, placement);
  return success(type != nullptr);
}

void printBareType(mlir::AsmPrinter& printer, mlir::Type type) {
  auto tensor = llvm::dyn_cast<TensorType>(type);
  if (!tensor) {
    printer << type;
    return;
  }
  printer << tensor.getElement() << str(tensor.getShape(), Spelling::Mlir);
  const Placement placement = tensor.getPlacement();
  if (placement.isPartial()) printer << " partial(" << nameOf(placement.reduction) << ")";
  if (!placement.isSplit()) return;
  printer << " split(" << placement.axis;
  if (placement.rows != tensor.dim(placement.axis)) {
    printer << ", " << placement.rows.str(Spelling::Mlir) << ", "
            << placement.run.str(Spelling::Mlir);
  }
  printer << (placement.even ? ") even" : ")");
  if (placement.over != MeshAxis::Data)
    printer << " " << nameOf(placement.over) << (placement.folded ? " folded" : "");
}

ParseResult parseTypes(mlir::AsmParser& parser, llvm::SmallVectorImpl<mlir::Type>& types) {
  return parser.parseCommaSeparatedList(
      [&] { return parseBareType(parser, types.emplace_back()); });
}

void printTypes(mlir::AsmPrinter& printer, mlir::TypeRange types) {
  llvm::interleaveComma(types, printer, [&](mlir::Type type) { printBareType(printer, type); });
}

// Lists of integers are dense arrays, and so is `[]`. An empty list of anything else is `none`.
ParseResult parseValue(mlir::AsmParser& parser, mlir::Attribute& value) {
  if (succeeded(parser.parseOptionalKeyword("none"))) {
    value = parser.getBuilder().getArrayAttr({});
    return success();
  }
  if (succeeded(parser.parseOptionalLess())) return parseBracketed(parser, value);
  if (parser.parseAttribute(value)) return failure();
  auto list = llvm::dyn_cast<mlir::ArrayAttr>(value);
  if (!list) return success();
  Axes integers;
  for (mlir::Attribute element : list) {
    auto integer = llvm::dyn_cast<mlir::IntegerAttr>(element);
    if (!integer || !integer.getType().isSignlessInteger(64)) return success();
    integers.push_back(integer.getInt());
  }
  value = parser.getBuilder().getDenseI64ArrayAttr(integers);
  return success();
}

void printValue(mlir::AsmPrinter& printer, mlir::Attribute value) {
  if (auto integer = llvm::dyn_cast<mlir::IntegerAttr>(value);
      integer && integer.getType().isSignlessInteger(64)) {
    printer << integer.getInt();
    return;
  }
  if (auto list = llvm::dyn_cast<mlir::ArrayAttr>(value); list && list.empty()) {
    printer << "none";
    return;
  }
  llvm::TypeSwitch<mlir::Attribute>(value)
      .Case<SizeAttr, ShapeAttr, ConditionAttr, mlir::DenseI64ArrayAttr>(
          [&](auto attr) { attr.print(printer); })
      .Default([&](mlir::Attribute attr) { printer << attr; });
}

ParseResult parseAttributes(mlir::OpAsmParser& parser, mlir::OperationState& state) {
  return parser.parseCommaSeparatedList(Delimiter::OptionalBraces, [&]() -> ParseResult {
    const llvm::SMLoc where = parser.getCurrentLocation();
    llvm::StringRef name;
    mlir::Attribute value = parser.getBuilder().getUnitAttr();
    if (parser.parseKeyword(&name)) return failure();
    if (succeeded(parser.parseOptionalEqual()) && parseValue(parser, value)) return failure();
    if (state.attributes.get(name)) return parser.emitError(where) << name << " is given twice";
    state.addAttribute(name, value);
    return success();
  });
}

ParseResult parseRegion(mlir::OpAsmParser& parser, mlir::Region& region) {
  llvm::SmallVector<mlir::OpAsmParser::Argument> arguments;
  auto argument = [&] {
    mlir::OpAsmParser::Argument& next = arguments.emplace_back();
    return failure(parser.parseArgument(next) || parser.parseColon() ||
                   parseBareType(parser, next.type));
  };
  if (parser.parseCommaSeparatedList(Delimiter::OptionalParen, argument) ||
      parser.parseRegion(region, arguments)) {
    return failure();
  }
  if (region.empty()) region.emplaceBlock();
  return success();
}

}  // namespace

mlir::Type TensorType::parse(mlir::AsmParser& parser) {
  mlir::Type type;
  if (parser.parseLess() || parseBareType(parser, type) || parser.parseGreater()) return {};
  if (llvm::isa<TensorType>(type)) return type;
  parser.emitError(parser.getNameLoc(), "expected a shape");
  return {};
}

void TensorType::print(mlir::AsmPrinter& printer) const {
  printer << "<";
  printBareType(printer, *this);
  printer << ">";
}

ParseResult parseOp(mlir::OpAsmParser& parser, mlir::OperationState& state) {
  llvm::SmallVector<mlir::OpAsmParser::UnresolvedOperand> operands;
  llvm::SmallVector<mlir::Type> operandTypes;
  // Without a colon to end them, operands could not be told from the next op's results.
  const char* afterName = parser.getCurrentLocation().getPointer();
  const bool sameLine = std::find(parser.getNameLoc().getPointer(), afterName, '\n') == afterName;
  if (sameLine && parser.parseOperandList(operands)) return failure();
  if (parseAttributes(parser, state)) return failure();

  if (succeeded(parser.parseOptionalColon())) {
    if (parseTypes(parser, operandTypes)) return failure();
    if (succeeded(parser.parseOptionalArrow())) {
      if (parseTypes(parser, state.types)) return failure();
    } else if (parser.getNumResults() > 0) {
      state.types.assign(operandTypes);
      operandTypes.assign(operands.size(), state.types.front());
    }
  }
  if (parser.resolveOperands(operands, operandTypes, parser.getNameLoc(), state.operands)) {
    return failure();
  }
  if (failed(parser.parseOptionalKeyword("do"))) return success();
  do {
    if (parseRegion(parser, *state.addRegion())) return failure();
  } while (succeeded(parser.parseOptionalKeyword("else")));
  return success();
}

void printOp(mlir::OpAsmPrinter& printer, mlir::Operation* op) {
  if (op->getNumOperands() > 0) printer << " " << op->getOperands();
  if (!op->getAttrs().empty()) {
    printer << " {";
    llvm::interleaveComma(op->getAttrs(), printer, [&](mlir::NamedAttribute named) {
      printer << named.getName().getValue();
      if (llvm::isa<mlir::UnitAttr>(named.getValue())) return;
      printer << " = ";
      printValue(printer, named.getValue());
    });
    printer << "}";
  }

  const bool hasResults = op->getNumResults() > 0;
  const bool implied = hasResults && llvm::all_of(op->getOperandTypes(), [&](mlir::Type type) {
                         return type == op->getResult(0).getType();
                       });
  if (hasResults || op->getNumOperands() > 0) printer << " : ";
  if (!implied) printTypes(printer, op->getOperandTypes());
  if (!implied && hasResults) printer << " -> ";
  printTypes(printer, op->getResultTypes());

  for (mlir::Region& region : op->getRegions()) {
    printer << (region.getRegionNumber() == 0 ? " do " : " else ");
    if (region.getNumArguments() > 0) {
      printer << "(";
      llvm::interleaveComma(region.getArguments(), printer, [&](mlir::Value argument) {
        printer << argument << ": ";
        printBareType(printer, argument.getType());
      });
      printer << ") ";
    }
    printer.printRegion(region, /*printEntryBlockArgs=*/false);
  }
}

}  // namespace lockstep
