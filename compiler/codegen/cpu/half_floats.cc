#include "compiler/codegen/cpu/half_floats.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "ops/core/scalars.h"

namespace lockstep::cpu {
namespace {

namespace arith = mlir::arith;
using mlir::Value;

// Arithmetic on the bits of a float32.
class Bits {
 public:
  explicit Bits(mlir::Operation* before) : b_(before->getLoc(), before) {}

  Value widen(Value bits, mlir::Type half) {
    const Value word = b_.create<arith::ExtUIOp>(b_.getI32Type(), bits);
    if (half.isBF16()) return asFloat(with<arith::ShLIOp>(word, 16));
    const Value magnitude = with<arith::ShLIOp>(with<arith::AndIOp>(word, 0x7fff), 13);
    // The multiplication mends the exponent's bias, of subnormal numbers too.
    const Value finite = asBits(b_.create<arith::MulFOp>(asFloat(magnitude), real(0x1p112)));
    const Value positive =
        ifBelow(magnitude, 0x7c00 << 13, finite, with<arith::OrIOp>(magnitude, kInfinity));
    return asFloat(b_.create<arith::OrIOp>(
        positive, with<arith::ShLIOp>(with<arith::AndIOp>(word, 0x8000), 16)));
  }

  // Rounds to the nearest, and ties to even.
  Value narrow(Value x, mlir::Type half) {
    const Value word = asBits(x);
    const Value magnitude = with<arith::AndIOp>(word, 0x7fffffff);
    Value result;
    if (half.isBF16()) {
      result = rounded(magnitude, 16);
    } else {
      // Adding a half leaves a subnormal number's digits at the end, rounded.
      const Value tiny = with<arith::SubIOp>(
          asBits(b_.create<arith::AddFOp>(asFloat(magnitude), real(0.5))), 0x3f000000);
      const Value normal = rounded(with<arith::SubIOp>(magnitude, 112 << 23), 13);
      result = ifBelow(magnitude, 113 << 23, tiny,
                       ifBelow(magnitude, 143 << 23, normal, integer(0x7c00)));
    }
    result = ifBelow(magnitude, kInfinity + 1, result, integer(0x7fff));
    const Value sign = with<arith::AndIOp>(with<arith::ShRUIOp>(word, 16), 0x8000);
    return b_.create<arith::TruncIOp>(b_.getI16Type(), b_.create<arith::OrIOp>(result, sign));
  }

 private:
  static constexpr int32_t kInfinity = 0x7f800000;

  Value integer(int32_t value) { return b_.create<arith::ConstantOp>(b_.getI32IntegerAttr(value)); }
  Value real(float value) { return b_.create<arith::ConstantOp>(b_.getF32FloatAttr(value)); }
  Value asFloat(Value x) { return b_.create<arith::BitcastOp>(b_.getF32Type(), x); }
  Value asBits(Value x) { return b_.create<arith::BitcastOp>(b_.getI32Type(), x); }

  template <typename Op>
  Value with(Value x, int32_t value) {
    return b_.create<Op>(x, integer(value));
  }

  Value ifBelow(Value x, int32_t limit, Value chosen, Value otherwise) {
    return b_.create<arith::SelectOp>(
        b_.create<arith::CmpIOp>(arith::CmpIPredicate::slt, x, integer(limit)), chosen, otherwise);
  }

  Value rounded(Value x, int dropped) {
    const Value odd = with<arith::AndIOp>(with<arith::ShRUIOp>(x, dropped), 1);
    return with<arith::ShRUIOp>(
        with<arith::AddIOp>(b_.create<arith::AddIOp>(x, odd), (1 << (dropped - 1)) - 1), dropped);
  }

  mlir::ImplicitLocOpBuilder b_;
};

}  // namespace

// Scalars::cast makes each conversion as a pair of ops, with the half-precision value between them.
void expandHalfFloats(kernel::FuncOp kernel) {
  kernel.walk([](mlir::Operation* second) {
    if (second->getNumOperands() != 1 || !isHalf(second->getOperand(0).getType())) return;
    mlir::Operation* first = second->getOperand(0).getDefiningOp();
    const mlir::Type half = second->getOperand(0).getType();
    Bits bits(second);
    if (llvm::isa<arith::ExtFOp>(second) && llvm::isa<arith::BitcastOp>(first)) {
      second->getResult(0).replaceAllUsesWith(bits.widen(first->getOperand(0), half));
    } else if (llvm::isa<arith::BitcastOp>(second) && llvm::isa<arith::TruncFOp>(first)) {
      second->getResult(0).replaceAllUsesWith(bits.narrow(first->getOperand(0), half));
    } else {
      return;
    }
    second->erase();
    if (first->use_empty()) first->erase();
  });
}

}  // namespace lockstep::cpu
