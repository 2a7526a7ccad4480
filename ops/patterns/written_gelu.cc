// Finds GELU with tanh or with erf, spelt with sums, products and quotients. As one op, its
// gradient takes less arithmetic, and a GPU's products can apply it. Both the function's argument
// and the whole are multiplied out, and their coefficients are compared.

#include <cmath>
#include <map>
#include "ops/core/blocks.h"
#include "ops/gelu.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/pointwise_ops.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// No spelling has more ops on any path.
constexpr int kDeepest = 6;

// The coefficients, by the powers of x and of the function's result.
using Polynomial = std::map<std::pair<int, int>, double>;

bool isArithmetic(Operation* op) { return llvm::isa<AddOp, MulOp, DivOp>(op); }

std::optional<Polynomial> multiplyOut(const Tensor& value, Value x, Value odd, int depth = 0) {
  if (value.value() == x) return Polynomial{{{1, 0}, 1}};
  if (value.value() == odd) return Polynomial{{{0, 1}, 1}};
  if (const std::optional<double> number = constantValue(value))
    return Polynomial{{{0, 0}, *number}};
  Operation* op = producerOf(value.value());
  if (depth == kDeepest || !isArithmetic(op)) return std::nullopt;
  std::optional<Polynomial> left =
      multiplyOut(value.builder()(op->getOperand(0)), x, odd, depth + 1);
  if (!left) return std::nullopt;
  const Tensor second = value.builder()(op->getOperand(1));
  if (llvm::isa<DivOp>(op)) {
    const double divisor = constantValue(second).value_or(0);
    if (divisor == 0) return std::nullopt;
    for (auto& [powers, factor] : *left) factor /= divisor;
    return left;
  }
  const auto right = multiplyOut(second, x, odd, depth + 1);
  if (!right) return std::nullopt;
  if (llvm::isa<AddOp>(op)) {
    for (const auto& [powers, factor] : *right) (*left)[powers] += factor;
    return left;
  }
  Polynomial product;
  for (const auto& [first, a] : *left) {
    for (const auto& [second, b] : *right)
      product[{first.first + second.first, first.second + second.second}] += a * b;
  }
  return product;
}

// Up to the rounding of the constants to float32.
bool matches(const std::optional<Polynomial>& found, const Polynomial& wanted) {
  return found && std::ranges::equal(*found, wanted, [](const auto& a, const auto& b) {
           return a.first == b.first && std::abs(a.second / b.second - 1) < 3e-7;
         });
}

// The x, at or under `candidate`, of which `argument` is that polynomial.
Value findInput(const Tensor& argument, const Polynomial& wanted, Value candidate, int depth = 0) {
  if (matches(multiplyOut(argument, candidate, nullptr), wanted)) return candidate;
  Operation* op = producerOf(candidate);
  if (depth == kDeepest || !isArithmetic(op)) return {};
  for (const Value operand : op->getOperands()) {
    if (const Value found = findInput(argument, wanted, operand, depth + 1)) return found;
  }
  return {};
}

// Replaces x * (1 + function(argument(x))) / 2.
template <typename Gelu>
void replaceGelu(Builder& b, Operation* function, const Polynomial& argument) {
  const Value odd = function->getResult(0);
  if (!typeOf(odd).getElement().isF32()) return;
  const Value x = findInput(b(function->getOperand(0)), argument, function->getOperand(0));
  for (Value whole = odd; x && whole.hasOneUse() && isArithmetic(*whole.user_begin());) {
    whole = whole.user_begin()->getResult(0);
    if (whole.getType() == x.getType() &&
        matches(multiplyOut(b(whole), x, odd), {{{1, 0}, 0.5}, {{1, 1}, 0.5}}))
      return whole.replaceAllUsesWith(b.apply<Gelu>({b(x)}).value());
  }
}

}  // namespace

void TanhOp::canonicalize(Builder& b, const RewriteOptions&) {
  replaceGelu<GeluOp>(b, *this, {{{1, 0}, kGeluLinear}, {{3, 0}, kGeluCubic}});
}

void ErfOp::canonicalize(Builder& b, const RewriteOptions&) {
  replaceGelu<ErfGeluOp>(b, *this, {{{1, 0}, kErfGeluScale}});
}

}  // namespace lockstep
