#include "compiler/codegen/cpu/approximations.h"

#include <array>
#include <limits>
#include <numbers>

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/ImplicitLocOpBuilder.h"

namespace lockstep::cpu {
namespace {

namespace arith = mlir::arith;
namespace math = mlir::math;
using mlir::Value;
using Test = arith::CmpFPredicate;

// Writes arithmetic just before an op, with as many lanes as it has.
class Lanes : public mlir::ImplicitLocOpBuilder {
 public:
  explicit Lanes(mlir::Operation* op)
      : ImplicitLocOpBuilder(op->getLoc(), op),
        vector_(llvm::dyn_cast<mlir::VectorType>(op->getResult(0).getType())) {}

  Value number(float value) { return splat(getF32FloatAttr(value)); }
  Value integer(int32_t value) { return splat(getI32IntegerAttr(value)); }
  Value bitcast(Value x, mlir::Type element) {
    return create<arith::BitcastOp>(vector_ ? vector_.clone(element) : element, x);
  }
  Value times(Value a, Value b) { return create<arith::MulFOp>(a, b); }
  Value fma(Value a, Value b, Value c) { return create<math::FmaOp>(a, b, c); }
  Value test(Test predicate, Value x, float bound) {
    return create<arith::CmpFOp>(predicate, x, number(bound));
  }
  Value select(Value condition, Value a, Value b) {
    return create<arith::SelectOp>(condition, a, b);
  }
  // A NaN passes through.
  Value limit(Test beyond, Value x, float bound) {
    const Value replaced = test(beyond, x, bound);
    return select(replaced, number(bound), x);
  }
  Value clamp(Value x, float least, float most) {
    return limit(Test::OLT, limit(Test::OGT, x, most), least);
  }
  // The highest power comes first.
  Value polynomial(llvm::ArrayRef<float> terms, Value x) {
    Value sum = number(terms.front());
    for (const float term : terms.drop_front()) sum = fma(sum, x, number(term));
    return sum;
  }

 private:
  Value splat(mlir::TypedAttr value) {
    if (vector_) value = mlir::DenseElementsAttr::get(vector_.clone(value.getType()), value);
    return create<arith::ConstantOp>(value);
  }

  mlir::VectorType vector_;
};

// x * P(x^2) / Q(x^2), for an odd function that tends to 1. At `largest` the quotient must exceed 1
// by more than any rounding, so that the result is exactly 1 from there on, and the slope 0.
void expandAsQuotient(mlir::Operation* op, llvm::ArrayRef<float> p, llvm::ArrayRef<float> q,
                      float largest) {
  Lanes b(op);
  const Value x = b.clamp(op->getOperand(0), -largest, largest);
  const Value square = b.times(x, x);
  const Value numerator = b.times(x, b.polynomial(p, square));
  const Value quotient = b.create<arith::DivFOp>(numerator, b.polynomial(q, square));
  op->getResult(0).replaceAllUsesWith(b.clamp(quotient, -1, 1));
  op->erase();
}

// Fitted for the least relative error, which is 3.1e-7 in float32. MLIR's own has three pieces, and
// selects each coefficient.
void expandErf(math::ErfOp op) {
  constexpr std::array kP = {2.30382284e-4F, 3.58117558e-3F, 5.14987037e-2F, 0.189720035F,
                             1.12837911F};
  constexpr std::array kQ = {-1.1220996e-7F,
                             2.31595586e-5F,
                             1.05382444e-3F,
                             1.44267101e-2F,
                             0.112800121F,
                             0.501467407F,
                             1.0F};
  expandAsQuotient(op, kP, kQ, 4.25F);
}

// Likewise 2.9e-7. MLIR's own takes longer, and may stop short of 1.
void expandTanh(math::TanhOp op) {
  constexpr std::array kP = {1.52923736e-8F, 2.19390658e-5F, 3.5743101e-3F, 0.13446793F, 1.0F};
  constexpr std::array kQ = {8.54766029e-7F, 3.41571314e-4F, 2.61747912e-2F, 0.467801213F, 1.0F};
  expandAsQuotient(op, kP, kQ, 10);
}

// exp(x) = exp(r) * 2^n, where r = x - n*log(2) is small. The power of two is applied in halves,
// each of which is a normal number even when the result is subnormal or infinite.
void expandExp(math::ExpOp op) {
  constexpr float kLeast = -104;  // below this the result rounds to 0
  constexpr float kMost = 89;     // and above this to infinity
  constexpr int kFractionBits = 23;
  // Adding it rounds to a whole number n, and leaves n plus two exponent biases in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 2 * 127;
  // log(2) in two parts, the first so short that its multiples are exact.
  constexpr float kLog2Head = 0x1.62e4p-1F;
  constexpr auto kLog2Tail = static_cast<float>(std::numbers::ln2 - kLog2Head);
  // Fitted for the least relative error, which is 3.2e-9 before rounding.
  constexpr std::array kTerms = {
      1.38142216e-3F, 8.36889911e-3F, 4.16684039e-2F, 0.166665196F, 0.49999994F, 1.0F, 1.0F};
  Lanes b(op);
  // A product that underflows is slow, and masked scores are common, so they take none.
  const Value vanishes = b.test(Test::OLT, op.getOperand(), kLeast);
  const Value zero = b.number(0);
  const Value x = b.select(vanishes, zero, b.limit(Test::OGT, op.getOperand(), kMost));
  const Value rounder = b.number(kRounder);
  const Value rounded = b.fma(x, b.number(std::numbers::log2e_v<float>), rounder);
  const Value n = b.create<arith::SubFOp>(rounded, rounder);
  const Value rough = b.fma(n, b.number(-kLog2Head), x);
  Value result = b.polynomial(kTerms, b.fma(n, b.number(-kLog2Tail), rough));
  const Value exponents = b.bitcast(rounded, b.getI32Type());
  const Value half = b.create<arith::ShRUIOp>(exponents, b.integer(1));
  for (const Value exponent : {half, Value(b.create<arith::SubIOp>(exponents, half))}) {
    const Value bits = b.create<arith::ShLIOp>(exponent, b.integer(kFractionBits));
    result = b.times(result, b.bitcast(bits, b.getF32Type()));
  }
  op.replaceAllUsesWith(b.select(vanishes, zero, result));
  op.erase();
}

// MLIR's polynomial reads a subnormal number as the least normal one, so it is given a larger one.
void scaleSubnormals(math::LogOp op) {
  constexpr int kShift = 24;
  Lanes b(op);
  const Value x = op.getOperand();
  const Value tiny = b.test(Test::OLT, x, std::numeric_limits<float>::min());
  const Value scaled = b.create<math::LogOp>(b.select(tiny, b.times(x, b.number(1 << kShift)), x));
  const Value shift = b.number(static_cast<float>(kShift * std::numbers::ln2));
  op.replaceAllUsesWith(b.select(tiny, b.create<arith::SubFOp>(scaled, shift), scaled));
  op.erase();
}

}  // namespace

void approximateFunctions(mlir::Operation* kernel) {
  kernel->walk(expandErf);
  kernel->walk(expandExp);
  kernel->walk(expandTanh);
  kernel->walk(scaleSubnormals);
}

}  // namespace lockstep::cpu
