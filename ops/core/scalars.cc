#include "ops/core/scalars.h"

#include <cmath>
#include <limits>

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

namespace lockstep {

namespace arith = mlir::arith;
using FloatTest = arith::CmpFPredicate;
using IntTest = arith::CmpIPredicate;
using mlir::Value;

mlir::Type scalarType(mlir::Type element) {
  if (isFloat(element) && !isHalf(element)) return element;
  return mlir::IntegerType::get(element.getContext(), element.getIntOrFloatBitWidth());
}

template <typename Op, typename... Arguments>
Value Scalars::make(Arguments... arguments) {
  return builder_.create<Op>(location_, arguments...);
}

template <typename FloatOp, typename SignedOp, typename UnsignedOp>
Value Scalars::pick(Value a, Value b) {
  if (isFloat(element_)) return make<FloatOp>(a, b);
  return isUnsigned(element_) ? make<UnsignedOp>(a, b) : make<SignedOp>(a, b);
}

Value Scalars::constant(double value) {
  if (!isFloat(element_)) return integer(static_cast<int64_t>(value));
  return make<arith::ConstantOp>(builder_.getFloatAttr(element_, value));
}

Value Scalars::integer(int64_t value) {
  const llvm::APInt bits = llvm::APInt(64, value).trunc(element_.getIntOrFloatBitWidth());
  return make<arith::ConstantOp>(builder_.getIntegerAttr(scalarType(element_), bits));
}

Value Scalars::identity(Reduction reduction) {
  if (reduction == Reduction::Sum) return constant(0);
  if (reduction == Reduction::Product) return constant(1);
  const bool least = reduction == Reduction::Max;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (isFloat(element_)) return constant(least ? -kInfinity : kInfinity);
  if (isUnsigned(element_)) return integer(least ? 0 : -1);
  const unsigned width = element_.getIntOrFloatBitWidth();
  return integer(least ? llvm::minIntN(width) : llvm::maxIntN(width));
}

Value Scalars::combine(Reduction reduction, Value a, Value b) {
  if (reduction == Reduction::Sum) {
    return isBool(element_) ? make<arith::OrIOp>(a, b) : pick<arith::AddFOp, arith::AddIOp>(a, b);
  }
  if (reduction == Reduction::Product) return pick<arith::MulFOp, arith::MulIOp>(a, b);
  // Cheaper than arith.maximumf, which also orders the two zeros.
  const Value better = select(reduction == Reduction::Max ? less(b, a) : less(a, b), a, b);
  return isFloat(element_) ? select(notEqual(a, a), a, better) : better;
}

Value Scalars::subtract(Value a, Value b) { return pick<arith::SubFOp, arith::SubIOp>(a, b); }

// The processor traps on a divisor of 0, and on -1 under the least integer.
Value Scalars::harmlessDivisor(Value b) {
  Value harmful = equal(b, integer(0));
  if (!isUnsigned(element_)) harmful = make<arith::OrIOp>(harmful, equal(b, integer(-1)));
  return select(harmful, integer(1), b);
}

Value Scalars::divide(Value a, Value b) {
  if (isFloat(element_)) return make<arith::DivFOp>(a, b);
  const Value divisor = harmlessDivisor(b);
  const Value quotient = pick<arith::DivFOp, arith::DivSIOp, arith::DivUIOp>(a, divisor);
  return select(equal(divisor, b), quotient, make<arith::MulIOp>(a, b));
}

Value Scalars::remainder(Value a, Value b) {
  const Value divisor = isFloat(element_) ? b : harmlessDivisor(b);
  return pick<arith::RemFOp, arith::RemSIOp, arith::RemUIOp>(a, divisor);
}

Value Scalars::shiftsAllOut(Value b) {
  return make<arith::CmpIOp>(IntTest::uge, b, integer(element_.getIntOrFloatBitWidth()));
}

Value Scalars::shiftLeft(Value a, Value b) {
  return select(shiftsAllOut(b), integer(0), make<arith::ShLIOp>(a, b));
}

Value Scalars::shiftRight(Value a, Value b) {
  if (isUnsigned(element_)) return select(shiftsAllOut(b), integer(0), make<arith::ShRUIOp>(a, b));
  const Value most = integer(element_.getIntOrFloatBitWidth() - 1);
  return make<arith::ShRSIOp>(a, select(shiftsAllOut(b), most, b));
}

Value Scalars::negate(Value a) {
  return isFloat(element_) ? make<arith::NegFOp>(a) : subtract(integer(0), a);
}

Value Scalars::abs(Value a) {
  if (isUnsigned(element_)) return a;
  return isFloat(element_) ? make<mlir::math::AbsFOp>(a) : make<mlir::math::AbsIOp>(a);
}

Value Scalars::equal(Value a, Value b) {
  if (isFloat(element_)) return make<arith::CmpFOp>(FloatTest::OEQ, a, b);
  return make<arith::CmpIOp>(IntTest::eq, a, b);
}

Value Scalars::notEqual(Value a, Value b) {
  if (isFloat(element_)) return make<arith::CmpFOp>(FloatTest::UNE, a, b);
  return make<arith::CmpIOp>(IntTest::ne, a, b);
}

Value Scalars::less(Value a, Value b) {
  if (isFloat(element_)) return make<arith::CmpFOp>(FloatTest::OLT, a, b);
  return make<arith::CmpIOp>(isUnsigned(element_) ? IntTest::ult : IntTest::slt, a, b);
}

Value Scalars::lessEqual(Value a, Value b) {
  if (isFloat(element_)) return make<arith::CmpFOp>(FloatTest::OLE, a, b);
  return make<arith::CmpIOp>(isUnsigned(element_) ? IntTest::ule : IntTest::sle, a, b);
}

Value Scalars::select(Value condition, Value a, Value b) {
  return make<arith::SelectOp>(condition, a, b);
}

Value Scalars::cast(Value a, mlir::Type to) {
  const mlir::Type type = scalarType(to);
  const mlir::Type single = builder_.getF32Type();
  if (isHalf(element_)) {
    const Value wide = make<arith::ExtFOp>(single, make<arith::BitcastOp>(element_, a));
    return Scalars(builder_, location_, single).cast(wide, to);
  }
  if (isHalf(to)) return make<arith::BitcastOp>(type, make<arith::TruncFOp>(to, cast(a, single)));
  if (type == scalarType(element_)) return a;
  if (isBool(to)) return notEqual(a, constant(0));
  const bool wider = to.getIntOrFloatBitWidth() > element_.getIntOrFloatBitWidth();
  if (isFloat(element_) && isFloat(to)) {
    return wider ? make<arith::ExtFOp>(type, a) : make<arith::TruncFOp>(type, a);
  }
  if (isFloat(to)) {
    return isUnsigned(element_) ? make<arith::UIToFPOp>(type, a) : make<arith::SIToFPOp>(type, a);
  }
  if (isFloat(element_)) {
    // Out of range the instruction's result is undefined. PyTorch then gets the least integer of
    // the width that it converts through.
    const int width = to.isInteger(64) || isUnsigned(to) ? 64 : 32;
    const mlir::Type wide = builder_.getIntegerType(width);
    Scalars integers(builder_, location_, wide);
    const Value whole = select(less(abs(a), constant(std::ldexp(1.0, width - 1))),
                               make<arith::FPToSIOp>(wide, a), integers.identity(Reduction::Max));
    return integers.cast(whole, to);
  }
  if (!wider) return make<arith::TruncIOp>(type, a);
  return isUnsigned(element_) ? make<arith::ExtUIOp>(type, a) : make<arith::ExtSIOp>(type, a);
}

}  // namespace lockstep
