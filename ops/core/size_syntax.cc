#include "ops/core/size_syntax.h"

#include "mlir/IR/Builders.h"
#include "ops/core/dialect.h"

namespace lockstep {
namespace {

using mlir::failure;
using mlir::ParseResult;
using mlir::succeeded;
using mlir::success;

class SizeParser {
 public:
  explicit SizeParser(mlir::AsmParser& parser) : parser_(parser) {}

  ParseResult sum(Size& size) {
    if (term(size)) return failure();
    while (true) {
      const bool plus = succeeded(parser_.parseOptionalPlus());
      if (!plus && failed(parser_.parseOptionalMinus())) return success();
      Size next;
      if (term(next)) return failure();
      size += plus ? next : -next;
    }
  }

  // A condition, or with `size` given also a bare size.
  ParseResult condition(Condition& result, std::optional<Size>* size = nullptr) {
    llvm::StringRef word;
    if (succeeded(parser_.parseOptionalKeyword(&word, {"all", "any"}))) {
      result.kind = word == "all" ? Condition::Kind::All : Condition::Kind::Any;
      return nested([&] {
        return parser_.parseCommaSeparatedList(mlir::AsmParser::Delimiter::Paren, [&] {
          return condition(result.parts.emplace_back());
        });
      });
    }
    if (sum(result.lhs)) return failure();
    if (failed(parser_.parseOptionalKeyword(&word, {"eq", "ne", "le"}))) {
      if (!size) return parser_.emitError(parser_.getCurrentLocation(), "expected eq, ne or le");
      *size = result.lhs;
      return success();
    }
    result.kind = word == "eq"   ? Condition::Kind::Equal
                  : word == "ne" ? Condition::Kind::NotEqual
                                 : Condition::Kind::LessEqual;
    return sum(result.rhs);
  }

 private:
  static constexpr int kDeepest = 64;

  ParseResult nested(llvm::function_ref<ParseResult()> parse) {
    if (++depth_ > kDeepest) {
      return parser_.emitError(parser_.getCurrentLocation(), "this size is nested too deeply");
    }
    const ParseResult result = parse();
    --depth_;
    return result;
  }

  ParseResult term(Size& size) {
    if (factor(size)) return failure();
    while (true) {
      const bool times = succeeded(parser_.parseOptionalStar());
      if (!times && failed(parser_.parseOptionalKeyword("floordiv"))) return success();
      Size next;
      if (factor(next)) return failure();
      size = times ? size * next : floorDiv(size, next);
    }
  }

  ParseResult factor(Size& size) {
    if (succeeded(parser_.parseOptionalMinus())) {
      if (nested([&] { return factor(size); })) return failure();
      size = -size;
      return success();
    }
    if (succeeded(parser_.parseOptionalLParen())) {
      return nested([&] { return failure(sum(size) || parser_.parseRParen()); });
    }
    llvm::StringRef name;
    if (succeeded(parser_.parseOptionalKeyword(&name))) {
      if (!llvm::is_contained({"min", "max", "share"}, name) ||
          failed(parser_.parseOptionalLParen())) {
        size = Size::symbol(name);
        return success();
      }
      Size other;
      if (nested([&] {
            return failure(sum(size) || parser_.parseComma() || sum(other) ||
                           parser_.parseRParen());
          })) {
        return failure();
      }
      if (name == "share" && !llvm::is_contained({kTensorRanks, kContextRanks}, other.asSymbol()))
        return parser_.emitError(parser_.getCurrentLocation(), "expected an axis of the mesh");
      size = (name == "share" ? share : name == "min" ? min : max)(size, other);
      return success();
    }
    int64_t value = 0;
    if (parser_.parseInteger(value)) return failure();
    size = value;
    return success();
  }

  mlir::AsmParser& parser_;
  int depth_ = 0;
};

ParseResult parseExtents(mlir::AsmParser& parser, Shape& shape) {
  if (succeeded(parser.parseOptionalRSquare())) return success();
  auto extent = [&]() -> ParseResult {
    if (failed(parser.parseOptionalQuestion())) return parseSize(parser, shape.emplace_back());
    shape.push_back(Size::unknown());
    return success();
  };
  return failure(parser.parseCommaSeparatedList(extent) || parser.parseRSquare());
}

template <typename Attr>
mlir::Attribute parseAttr(mlir::AsmParser& parser) {
  const llvm::SMLoc where = parser.getCurrentLocation();
  mlir::Attribute attribute;
  if (parser.parseLess() || parseBracketed(parser, attribute)) return {};
  if (llvm::isa<Attr>(attribute)) return attribute;
  parser.emitError(where, "expected a ") << Attr::getMnemonic();
  return {};
}

}  // namespace

ParseResult parseSize(mlir::AsmParser& parser, Size& size) { return SizeParser(parser).sum(size); }

ParseResult parseShape(mlir::AsmParser& parser, Shape& shape) {
  return failure(parser.parseLSquare() || parseExtents(parser, shape));
}

ParseResult parseBracketed(mlir::AsmParser& parser, mlir::Attribute& attribute) {
  mlir::MLIRContext* context = parser.getContext();
  if (succeeded(parser.parseOptionalLSquare())) {
    Shape shape;
    if (parseExtents(parser, shape)) return failure();
    attribute = ShapeAttr::get(context, shape);
  } else {
    Condition condition;
    std::optional<Size> size;
    if (SizeParser(parser).condition(condition, &size)) return failure();
    attribute = size ? mlir::Attribute(SizeAttr::get(context, *size))
                     : ConditionAttr::get(context, condition);
  }
  return parser.parseGreater();
}

mlir::Attribute SizeAttr::parse(mlir::AsmParser& parser, mlir::Type) {
  return parseAttr<SizeAttr>(parser);
}
mlir::Attribute ShapeAttr::parse(mlir::AsmParser& parser, mlir::Type) {
  return parseAttr<ShapeAttr>(parser);
}
mlir::Attribute ConditionAttr::parse(mlir::AsmParser& parser, mlir::Type) {
  return parseAttr<ConditionAttr>(parser);
}

void SizeAttr::print(mlir::AsmPrinter& printer) const {
  printer << "<" << getValue().str(Spelling::Mlir) << ">";
}
void ShapeAttr::print(mlir::AsmPrinter& printer) const {
  printer << "<" << str(getValue(), Spelling::Mlir) << ">";
}
void ConditionAttr::print(mlir::AsmPrinter& printer) const {
  printer << "<" << getValue().str(Spelling::Mlir) << ">";
}

}  // namespace lockstep
