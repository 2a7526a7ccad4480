#include "compiler/import/expression.h"

#include <cmath>
#include <limits>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/SaveAndRestore.h"
#include "ops/composites/arithmetic.h"
#include "ops/pointwise.h"

namespace lockstep::pt2 {
namespace {

using llvm::StringRef;
using Kind = Object::Kind;

constexpr int kMaxNesting = 100;
// Each operator can square the length of a polynomial, so a few nodes could exhaust the memory.
constexpr int kMaxAtoms = 500;

// ------------------------------------------------------------------------------------ operators

bool isSize(const Object& x) { return x.kind == Kind::Integer && !x.tensor; }
bool isCondition(const Object& x) { return x.kind == Kind::Truth && !x.tensor; }

bool isComparison(StringRef name) {
  return llvm::is_contained({"eq", "ne", "lt", "le", "gt", "ge"}, name);
}

// For Sizes and for Tensors.
template <typename T>
auto comparison(StringRef name, const T& a, const T& b) {
  if (name == "eq") return equal(a, b);
  if (name == "ne") return notEqual(a, b);
  if (name == "lt" || name == "gt") return name == "lt" ? less(a, b) : less(b, a);
  return name == "le" ? lessEqual(a, b) : lessEqual(b, a);
}

std::optional<Size> sizeOperator(StringRef name, const Size& a, const Size& b) {
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul") return a * b;
  if (name == "floordiv") return floorDiv(a, b);
  if (name == "mod") return mod(a, b);
  if (name == "max") return max(a, b);
  if (name == "min") return min(a, b);
  const int64_t small = b.constant().value_or(-1);
  if (small < 0 || small > 62) return std::nullopt;
  if (name == "lshift") return a * (int64_t{1} << small);
  if (name == "rshift") return floorDiv(a, int64_t{1} << small);
  if (name == "pow" && (a.terms().size() <= 1 || (small <= 2))) return product(Shape(small, a));
  return std::nullopt;
}

std::optional<Ratio> ratioOf(const Object& x) {
  if (isSize(x)) return Ratio{x.integer, 1};
  if (x.kind != Kind::Real || x.tensor) return x.ratio;
  for (int64_t denominator = 1; denominator <= 1024; denominator *= 2) {
    const double numerator = x.real * static_cast<double>(denominator);
    if (std::abs(numerator) < 0x1p40 && numerator == std::floor(numerator)) {
      return Ratio{static_cast<int64_t>(numerator), denominator};
    }
  }
  return std::nullopt;
}

// Whether a double holds the quotient with no rounding.
bool isExact(const std::optional<Ratio>& x) {
  return x && llvm::isPowerOf2_64(x->denominator.constant().value_or(0));
}

std::optional<Ratio> ratioOperator(const Facts& facts, StringRef name, const Ratio& a,
                                   const Ratio& b) {
  const Size left = a.numerator * b.denominator;
  const Size right = b.numerator * a.denominator;
  const Size both = a.denominator * b.denominator;
  if (name == "add") return Ratio{left + right, both};
  if (name == "sub") return Ratio{left - right, both};
  if (name == "mul") return Ratio{a.numerator * b.numerator, both};
  if (name == "truediv" && facts.proves(lessEqual(0, right))) return Ratio{left, right};
  return std::nullopt;
}

Tensor tensorOperator(StringRef name, const Tensor& a, const Tensor& b) {
  if (isComparison(name)) return comparison(name, a, b);
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul") return a * b;
  if (name == "truediv") return a / b;
  if (name == "floordiv") return floorDivide(a, b);
  if (name == "mod") return floorRemainder(a, b);
  if (name == "pow") return power(a, b);
  if (name == "max") return maximum(a, b);
  if (name == "min") return minimum(a, b);
  if (name == "and_") return a & b;
  if (name == "or_") return a | b;
  if (name == "lshift") return shiftLeft(a, b);
  if (name == "rshift") return shiftRight(a, b);
  throw ProgramError("there is no function " + name + " of two numbers");
}

Object binary(Context& context, StringRef name, const Object& a, const Object& b) {
  if (isCondition(a) && isCondition(b) && (name == "and_" || name == "or_")) {
    return name == "and_" ? allOf({a.truth, b.truth}) : anyOf({a.truth, b.truth});
  }
  if (isSize(a) && isSize(b)) {
    if (const std::optional<Size> result = sizeOperator(name, a.integer, b.integer)) {
      int atoms = 0;
      result->forEachAtom([&](const AtomRef&) { ++atoms; });
      expect(atoms <= kMaxAtoms, "an expression of sizes is too long");
      return *result;
    }
  }
  const std::optional<double> left = a.literal();
  const std::optional<double> right = b.literal();
  if (left && right && name == "mul") return Object::ofReal(*left * *right);
  const std::optional<Ratio> x = ratioOf(a);
  const std::optional<Ratio> y = ratioOf(b);
  if (x && y && isComparison(name) && (isExact(x) || isExact(y))) {
    return comparison(name, x->numerator * y->denominator, y->numerator * x->denominator);
  }

  Builder& builder = context.builder();
  const bool real = a.kind == Kind::Real || b.kind == Kind::Real || name == "truediv" ||
                    (name == "pow" && b.literal().value_or(0) < 0);
  mlir::Type element = real ? mlir::Type(builder.getF64Type()) : builder.getI64Type();
  if (a.kind == Kind::Truth && b.kind == Kind::Truth && name.ends_with("_")) {
    element = builder.getI1Type();
  }
  Object result = Object::ofScalar(
      tensorOperator(name, context.toTensor(a, element), context.toTensor(b, element)));
  if (x && y && isExact(x) && isExact(y)) {
    result.ratio = ratioOperator(context.facts(), name, *x, *y);
  }
  return result;
}

Object toInteger(Context& context, StringRef name, const Object& x) {
  if (x.kind == Kind::Integer) return x;
  if (const double value = x.literal().value_or(-1);
      name == "floor" && value >= 0 && value < 0x1p62) {
    return Size(static_cast<int64_t>(value));
  }
  if (const std::optional<Ratio> ratio = ratioOf(x)) {
    const auto& [numerator, denominator] = *ratio;
    const bool positive = context.facts().withSymbolsAtLeast(1).proves(lessEqual(0, numerator));
    if (name == "ceil") return ceilDiv(numerator, denominator);
    if (name == "floor" || (name == "trunc" && positive)) return floorDiv(numerator, denominator);
  }
  Builder& b = context.builder();
  Tensor value = context.toTensor(x, b.getF64Type());
  if (name == "floor") value = floor(value);
  if (name == "ceil") value = ceil(value);
  if (name == "round") value = round(value);
  return Object::ofScalar(cast(value, b.getI64Type()));
}

Object unary(Context& context, StringRef name, const Object& x) {
  if (name == "pos") return x;
  if (name == "neg" && x.kind == Kind::Real && !x.tensor) return Object::ofReal(-x.real);
  if (name == "neg") return binary(context, "mul", x, Size(-1));
  if (name == "abs") return binary(context, "max", x, unary(context, "neg", x));
  if (name == "float") return x.kind == Kind::Real ? x : binary(context, "truediv", x, Size(1));
  if (name == "not_") return isCondition(x) ? x.truth.negated() : binary(context, "eq", x, Size(0));
  if (llvm::is_contained({"trunc", "floor", "ceil", "round"}, name)) {
    return toInteger(context, name, x);
  }
  expect(name == "sqrt", "there is no function " + name + " of one number");
  return Object::ofScalar(sqrt(context.toTensor(x, context.builder().getF64Type())));
}

Object choose(Context& context, const Object& test, const Object& chosen, const Object& otherwise) {
  if (const std::optional<double> known = test.literal()) return *known != 0 ? chosen : otherwise;
  Builder& b = context.builder();
  const Kind kind = std::max(chosen.kind, otherwise.kind);
  const mlir::Type element = kind == Kind::Real ? mlir::Type(b.getF64Type())
                                                : b.getIntegerType(kind == Kind::Truth ? 1 : 64);
  return Object::ofScalar(select(context.toTensor(test, b.getI1Type()),
                                 context.toTensor(chosen, element),
                                 context.toTensor(otherwise, element)));
}

// The operator for a function as SymPy, PyTorch or Python names it.
StringRef operatorNamed(StringRef name) {
  return llvm::StringSwitch<StringRef>(name)
      .Case("Add", "add")
      .Case("Mul", "mul")
      .Cases("Pow", "PowByNatural", "FloatPow", "pow")
      .Cases("FloorDiv", "CleanDiv", "floordiv")
      .Cases("Mod", "PythonMod", "mod")
      .Cases("IntTrueDiv", "FloatTrueDiv", "Rational", "truediv")
      .Cases("Max", "sym_max", "max")
      .Cases("Min", "sym_min", "min")
      .Cases("Integer", "Identity", "pos")
      .Cases("ToFloat", "sym_float", "float")
      .Cases("TruncToInt", "sym_int", "int", "trunc")
      .Case("FloorToInt", "floor")
      .Case("CeilToInt", "ceil")
      .Case("RoundToInt", "round")
      .Cases("OpaqueUnaryFn_sqrt", "_sym_sqrt", "sym_sqrt", "sqrt")
      .Case("sym_not", "not_")
      .Default(name);
}

// --------------------------------------------------------------------------------------- parser

struct Infix {
  StringRef token, name;
  int precedence;
};

constexpr int kNotPrecedence = 3;
constexpr int kSignPrecedence = 10;
// A token comes before the tokens that it starts with.
constexpr std::array<Infix, 19> kInfixes = {{
    {"**", "pow", 11}, {"//", "floordiv", 9}, {"<<", "lshift", 7}, {">>", "rshift", 7},
    {"==", "eq", 4},   {"!=", "ne", 4},       {"<=", "le", 4},     {">=", "ge", 4},
    {"<", "lt", 4},    {">", "gt", 4},        {"*", "mul", 9},     {"/", "truediv", 9},
    {"%", "mod", 9},   {"+", "add", 8},       {"-", "sub", 8},     {"&", "and_", 6},
    {"|", "or_", 5},   {"and", "and_", 2},    {"or", "or_", 1},
}};

bool isWordCharacter(char c) { return llvm::isAlnum(c) || c == '_' || !llvm::isASCII(c); }

class Parser {
 public:
  Parser(Context& context, StringRef source, Locals locals)
      : context_(context), rest_(source), locals_(locals) {}

  Object whole() {
    const Object result = conditional();
    if (!rest_.trim().empty()) fail();
    return result;
  }

 private:
  [[noreturn]] void fail() const {
    throw ProgramError("unexpected " +
                       (rest_.empty() ? "end" : "'" + rest_.take_front(20).str() + "'"));
  }

  bool accept(StringRef token) {
    rest_ = rest_.ltrim();
    if (isWordCharacter(token[0]) && rest_.take_while(isWordCharacter) != token) return false;
    return rest_.consume_front(token);
  }

  void need(StringRef token) {
    if (!accept(token)) fail();
  }

  StringRef word() {
    rest_ = rest_.ltrim();
    const StringRef taken = rest_.take_while(isWordCharacter);
    if (taken.empty()) fail();
    rest_ = rest_.drop_front(taken.size());
    return taken;
  }

  std::optional<StringRef> quoted() {
    for (const StringRef quote : {"'", "\""}) {
      if (!accept(quote)) continue;
      const StringRef text = rest_.substr(0, rest_.find(quote));
      rest_ = rest_.drop_front(text.size());
      need(quote);
      return text;
    }
    return std::nullopt;
  }

  Object conditional() {
    const llvm::SaveAndRestore deeper(depth_, depth_ + 1);
    const Object chosen = operation(0);
    if (!accept("if")) return chosen;
    const Object test = operation(0);
    need("else");
    return choose(context_, test, chosen, conditional());
  }

  // An expression whose operators all bind more tightly than `floor`.
  Object operation(int floor) {
    const llvm::SaveAndRestore deeper(depth_, depth_ + 1);
    expect(depth_ <= kMaxNesting, "an expression nests too deeply");
    Object left = prefixed();
    std::optional<Object> compared;  // in a chain such as 2 <= n <= 8, the operand just before
    while (true) {
      const StringRef before = rest_;
      const auto* infix = llvm::find_if(kInfixes, [&](const Infix& i) { return accept(i.token); });
      if (infix == kInfixes.end() || infix->precedence <= floor) {
        rest_ = before;
        return left;
      }
      const Object right = operation(infix->name == "pow" ? kSignPrecedence : infix->precedence);
      if (compared && isComparison(infix->name)) {
        left = apply("and_", {left, apply(infix->name, {*compared, right})});
      } else {
        left = apply(infix->name, {left, right});
      }
      compared = isComparison(infix->name) ? std::optional(right) : std::nullopt;
    }
  }

  Object prefixed() {
    if (accept("not")) return apply("not_", operation(kNotPrecedence));
    if (accept("-")) return apply("neg", operation(kSignPrecedence));
    if (accept("(")) {
      const Object inner = conditional();
      need(")");
      return inner;
    }
    if (const std::optional<StringRef> text = quoted()) return Object::ofText(*text);
    if (!rest_.empty() && llvm::isDigit(rest_[0])) return number();
    if (locals_ && accept("L")) return local();
    StringRef name = word();
    while (accept(".")) name = word();
    if (accept("(")) return call(name);
    if (name == "True" || name == "False") return name == "True" ? allOf({}) : anyOf({});
    if (name == "inf") return Object::ofReal(std::numeric_limits<double>::infinity());
    expect(!locals_, "the name " + name + " is not known");
    return context_.archiveSymbol(name);
  }

  Object number() {
    size_t end = 0;
    auto continues = [&](char c) {
      return llvm::isDigit(c) || c == '.' || c == 'e' ||
             ((c == '-' || c == '+') && rest_[end - 1] == 'e');
    };
    while (end < rest_.size() && continues(rest_[end])) ++end;
    const StringRef digits = rest_.take_front(end);
    int64_t integer = 0;
    double real = 0;
    const bool whole = !digits.getAsInteger(10, integer);
    if (!whole && digits.getAsDouble(real)) fail();
    rest_ = rest_.drop_front(end);
    return whole ? Object(Size(integer)) : Object::ofReal(real);
  }

  Object local() {
    std::vector<std::string> steps;
    while (true) {
      if (accept("[")) {
        const std::optional<StringRef> key = quoted();
        steps.push_back(key ? key->str() : word().str());
        need("]");
      } else if (accept(".")) {
        steps.push_back(word().str());
        if (accept("()")) steps.back() += "()";
      } else {
        return locals_(steps);
      }
    }
  }

  Object call(StringRef name) {
    std::vector<Object> operands;
    do {
      // Keywords only say what SymPy may assume.
      const StringRef after = rest_.ltrim().drop_while(isWordCharacter);
      if (after.starts_with("=") && !after.starts_with("==")) {
        rest_ = after.drop_front();
        word();
      } else {
        operands.push_back(conditional());
      }
    } while (accept(","));
    need(")");
    if (operands.size() == 1 && operands[0].kind == Kind::Text) {
      const StringRef text = operands[0].text;
      if (name == "Symbol") return context_.archiveSymbol(text);
      if (double real = 0; name.equals_insensitive("float") && !text.getAsDouble(real)) {
        return Object::ofReal(real);
      }
    }
    return apply(name, operands);
  }

  Object apply(StringRef name, llvm::ArrayRef<Object> operands) {
    return applyOperator(context_, name, operands);
  }

  Context& context_;
  StringRef rest_;
  Locals locals_;
  int depth_ = 0;
};

}  // namespace

Object applyOperator(Context& context, StringRef name, llvm::ArrayRef<Object> operands) {
  expect(!operands.empty() && llvm::all_of(operands, [](const Object& x) { return x.isNumber(); }),
         name + " takes numbers");
  name = operatorNamed(name);
  if (name == "sym_ite" && operands.size() == 3) {
    return choose(context, operands[0], operands[1], operands[2]);
  }
  if (operands.size() == 1) return unary(context, name, operands[0]);
  Object result = operands[0];
  for (const Object& next : operands.drop_front()) result = binary(context, name, result, next);
  return result;
}

Object evaluate(Context& context, StringRef source, Locals locals) {
  return Parser(context, source, locals).whole();
}

std::optional<Size> archiveSize(Context& context, StringRef source) {
  try {
    const Object value = evaluate(context, source);
    return isSize(value) ? std::optional(value.integer) : std::nullopt;
  } catch (const ProgramError&) {
    return std::nullopt;
  }
}

}  // namespace lockstep::pt2
