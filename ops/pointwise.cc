#include "ops/pointwise.h"

#include <array>
#include <numbers>

#include <limits>
#include "llvm/ADT/SetVector.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "ops/core/addressing.h"
#include "ops/core/blocks.h"
#include "ops/core/scalars.h"
#include "ops/gelu.h"
#include "ops/generators.h"
#include "ops/pointwise_ops.h"
#include "ops/program.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// runtime/backends/common/dropout.h draws the same numbers.
constexpr uint64_t kSplitMixStep = 0x9e3779b97f4a7c15;

// ------------------------------------------------------------------------ shapes and placements

enum class Takes : uint8_t {
  Anything,
  Numbers,
  Floats,
  Float32,
  Integers,
  Int64,
  Comparison,
  Cast,
  Selection
};

bool accepts(Takes takes, mlir::Type element) {
  switch (takes) {
    case Takes::Numbers:
      return !isBool(element);
    case Takes::Floats:
      return isFloat(element);
    case Takes::Float32:
      return element.isF32();
    case Takes::Integers:
      return !isFloat(element);
    case Takes::Int64:
      return element.isInteger(64);
    default:
      return true;
  }
}

void inferPointwise(ShapeInference& s, Operation* op, Takes takes) {
  const unsigned last = op->getNumOperands() - 1;
  mlir::Type element = s.operand(last).getElement();
  if (!accepts(takes, element)) {
    throw ProgramError(op->getName().stripDialect() + " does not take " + nameOf(element));
  }
  if (last > 0) s.expectSameElements(last - 1, last);
  if (takes == Takes::Selection) {
    expect(isBool(s.operand(0).getElement()), "a condition must be boolean");
  }
  if (takes == Takes::Comparison) element = mlir::IntegerType::get(op->getContext(), 1);
  if (takes == Takes::Cast) element = s.declared().getElement();

  Shape shape(s.operand(0).getShape());
  for (unsigned i = 1; i <= last; ++i) shape = s.broadcast(shape, s.operand(i).getShape());
  s.result(element, shape);
}

ShardingRule pointwiseRule(Operation* op) {
  ShardingRule rule = ShardingRule::alike(op->getNumOperands(), typeOf(op->getResult(0)).rank());
  if (!isFloat(typeOf(op->getResult(0)).getElement())) return rule;
  if (llvm::isa<AddOp, SubOp>(op)) rule.linearIn = {{0, 1}};
  if (llvm::isa<NegOp, DivOp>(op)) rule.linearIn = {{0}};
  if (llvm::isa<MulOp>(op)) rule.linearIn = {{0}, {1}};
  if (llvm::isa<SelectOp>(op)) rule.linearIn = {{1, 2}};
  // So the ranks' half-precision gradients are widened before they are added up.
  if (llvm::isa<CastOp>(op) && isHalf(typeOf(op->getOperand(0)).getElement()) &&
      !isHalf(typeOf(op->getResult(0)).getElement()))
    rule.linearIn = {{0}};
  return rule;
}

// ------------------------------------------------------------------------------------ gradients

constexpr double kErfSlope = 2 * std::numbers::inv_sqrtpi;

std::array<Tensor, 4> tensorOperands(Builder& b, Operation* op) {
  std::array<Tensor, 4> tensors = {b(op->getResult(0))};
  for (auto [i, operand] : llvm::enumerate(op->getOperands())) tensors[i + 1] = b(operand);
  return tensors;
}

Tensor shareOfLarger(const Tensor& g, const Tensor& x, const Tensor& y) {
  return select(less(x, y), 0, select(equal(x, y), g * 0.5, g));
}

Tensor inverseSquare(const Tensor& x, const Tensor& y) {
  const Tensor square = x * x + y * y;
  return select(equal(square, 0), 0, 1 / square);
}

// ----------------------------------------------------------------------------------- identities

Tensor simplifyPointwise(Builder& b, Operation* op) {
  const auto [r, x, y, z] = tensorOperands(b, op);
  auto is = [](const Tensor& tensor, double value) { return constantValue(tensor) == value; };
  if (llvm::isa<AddOp, SubOp, OrOp>(op) && is(y, 0)) return x;
  if (llvm::isa<AddOp, OrOp>(op) && is(x, 0)) return y;
  const bool conjunction = llvm::isa<AndOp>(op) && isBool(r.element());
  if ((llvm::isa<MulOp, DivOp>(op) || conjunction) && is(y, 1)) return x;
  if ((llvm::isa<MulOp>(op) || conjunction) && is(x, 1)) return y;
  if (llvm::isa<SelectOp>(op) && (is(x, 1) || y.value() == z.value())) return y;
  if (llvm::isa<SelectOp>(op) && is(x, 0)) return z;
  if (llvm::isa<NegOp>(op)) {
    if (auto inner = x.value().getDefiningOp<NegOp>()) return b(inner.getOperand());
  }
  if (llvm::isa<CastOp>(op)) {
    if (x.element() == r.element()) return x;
    if (is(x, 1)) return fullLike(r, 1);
    auto inner = baseOf(x.value()).getDefiningOp<CastOp>();
    if (inner && isHalf(r.element()) && x.element().isF32() &&
        inner.getOperand().getType() == inner.getType().with(r.element())) {
      return b(viewedLike(b, x.value(), inner.getOperand()));
    }
  }
  return {};
}

// ---------------------------------------------------------------------------------- scalar code

std::tuple<Scalars, Value, Value, Value> scalarOperands(Emitter& e, Operation* op,
                                                        llvm::ArrayRef<Size> index) {
  std::array<Value, 3> values;
  for (auto [value, operand] : llvm::zip(values, op->getOperands())) {
    value = e.element(operand, index);
  }
  const mlir::Type element = typeOf(op->getOperands().back()).getElement();
  return {Scalars(e.builder(), e.location(), element), values[0], values[1], values[2]};
}

Value emitSigmoid(Emitter& e, Scalars& s, Value x) {
  const Value one = s.constant(1);
  return s.divide(one, s.combine(Reduction::Sum, one, e.make<mlir::math::ExpOp>(s.negate(x))));
}

Value emitStepsBetween(Emitter& e, Value exact, Value rounded) {
  namespace arith = mlir::arith;
  const mlir::Type word = e.builder().getI32Type();
  Scalars s(e.builder(), e.location(), word);
  const Value steps =
      s.subtract(e.make<arith::BitcastOp>(word, exact), e.make<arith::BitcastOp>(word, rounded));
  return e.make<arith::TruncIOp>(e.builder().getI16Type(),
                                 s.combine(Reduction::Min, steps, s.integer(INT16_MAX)));
}

Value emitAddSteps(Emitter& e, Value x, Value steps) {
  namespace arith = mlir::arith;
  const mlir::Type word = e.builder().getI32Type();
  return e.make<arith::BitcastOp>(x.getType(),
                                  e.make<arith::AddIOp>(e.make<arith::BitcastOp>(word, x),
                                                        e.make<arith::FPToSIOp>(word, steps)));
}

// SplitMix64 (Steele, Lea and Flood, 2014), whose state after `counter` steps is known directly.
Value emitSplitMix(Emitter& e, Value key, Value counter) {
  Scalars s(e.builder(), e.location(), e.builder().getI64Type());
  auto times = [&](Value a, uint64_t b) {
    return s.combine(Reduction::Product, a, s.integer(static_cast<int64_t>(b)));
  };
  auto fold = [&](Value a, int64_t bits) {
    return e.make<mlir::arith::XOrIOp>(a, e.make<mlir::arith::ShRUIOp>(a, s.integer(bits)));
  };
  const Value steps = s.combine(Reduction::Sum, counter, s.integer(1));
  Value state = s.combine(Reduction::Sum, key, times(steps, kSplitMixStep));
  state = times(fold(state, 30), 0xbf58476d1ce4e5b9);
  state = times(fold(state, 27), 0x94d049bb133111eb);
  return fold(state, 31);
}

Value emitCheck(Emitter& e, Value x, const Size& lower, const Size& upper) {
  const Size value = e.sizeOf(x);
  e.check(allOf({lessEqual(lower, value), less(value, upper)}), x);
  return x;
}

// ------------------------------------------------------------------------------------- building

// Numbers take the type of the last tensor among the operands.
Tensor pointwise(llvm::StringRef name, llvm::ArrayRef<Operand> operands) {
  const auto reversed = llvm::reverse(operands);
  const auto like = llvm::find_if(reversed, [](const Operand& x) { return bool(x.tensor); });
  expect(like != reversed.end(), "an operand of " + name + " is missing");
  Builder& b = like->tensor.builder();
  llvm::SmallVector<Tensor, 3> tensors;
  for (const Operand& x : operands) {
    tensors.push_back(x.tensor ? x.tensor : scalar(b, like->tensor.element(), x.number));
  }
  const Tensor result = b.apply(name, tensors, {}, {});
  if (b.broadcasts() == Builder::Broadcasts::Explicit) {
    broadcastOperands(b, result.value().getDefiningOp());
  }
  return result;
}

template <typename Op, typename... Operands>
Tensor pointwise(const Operands&... operands) {
  return pointwise(Op::getOperationName(), {Operand(operands)...});
}

}  // namespace

void addPointwiseOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/pointwise.cc.inc"
      >();
}

Tensor CheckOp::fails(Builder& b) {
  const Tensor x = b(getResult());
  const Tensor below = less(x, sizeLike(x, getLower()));
  return reduce(below | lessEqual(sizeLike(x, getUpper()), x), Reduction::Max, allAxes(x));
}

mlir::DictionaryAttr CheckOp::describeFault() { return (*this)->getAttrDictionary(); }

mlir::OpOperand* RandomBitsOp::stepOperand() {
  auto counter = baseOf(getRhs()).getDefiningOp<StateOp>();
  return counter && counter.getKind() == "step" ? &getRhsMutable() : nullptr;
}

Tensor operator-(const Tensor& x) { return pointwise<NegOp>(x); }
Tensor abs(const Tensor& x) { return pointwise<AbsOp>(x); }
Tensor relu(const Tensor& x) { return pointwise<ReluOp>(x); }
Tensor sigmoid(const Tensor& x) { return pointwise<SigmoidOp>(x); }
Tensor rsqrt(const Tensor& x) { return pointwise<RsqrtOp>(x); }
Tensor sqrt(const Tensor& x) { return pointwise<SqrtOp>(x); }
Tensor exp(const Tensor& x) { return pointwise<ExpOp>(x); }
Tensor expm1(const Tensor& x) { return pointwise<Expm1Op>(x); }
Tensor log(const Tensor& x) { return pointwise<LogOp>(x); }
Tensor log1p(const Tensor& x) { return pointwise<Log1pOp>(x); }
Tensor sin(const Tensor& x) { return pointwise<SinOp>(x); }
Tensor cos(const Tensor& x) { return pointwise<CosOp>(x); }
Tensor tan(const Tensor& x) { return pointwise<TanOp>(x); }
Tensor asin(const Tensor& x) { return pointwise<AsinOp>(x); }
Tensor acos(const Tensor& x) { return pointwise<AcosOp>(x); }
Tensor tanh(const Tensor& x) { return pointwise<TanhOp>(x); }
Tensor asinh(const Tensor& x) { return pointwise<AsinhOp>(x); }
Tensor acosh(const Tensor& x) { return pointwise<AcoshOp>(x); }
Tensor erf(const Tensor& x) { return pointwise<ErfOp>(x); }
Tensor erfc(const Tensor& x) { return pointwise<ErfcOp>(x); }
Tensor floor(const Tensor& x) { return pointwise<FloorOp>(x); }
Tensor ceil(const Tensor& x) { return pointwise<CeilOp>(x); }
Tensor round(const Tensor& x) { return pointwise<RoundOp>(x); }
Tensor trunc(const Tensor& x) { return pointwise<TruncOp>(x); }

Tensor pow(const Operand& x, const Operand& y) { return pointwise<PowOp>(x, y); }
Tensor atan2(const Operand& x, const Operand& y) { return pointwise<Atan2Op>(x, y); }
Tensor copysign(const Operand& x, const Operand& y) { return pointwise<CopySignOp>(x, y); }
Tensor operator+(const Operand& x, const Operand& y) { return pointwise<AddOp>(x, y); }
Tensor operator-(const Operand& x, const Operand& y) { return pointwise<SubOp>(x, y); }
Tensor operator*(const Operand& x, const Operand& y) { return pointwise<MulOp>(x, y); }
Tensor operator/(const Operand& x, const Operand& y) { return pointwise<DivOp>(x, y); }
Tensor operator%(const Operand& x, const Operand& y) { return pointwise<RemOp>(x, y); }
Tensor maximum(const Operand& x, const Operand& y) { return pointwise<MaximumOp>(x, y); }
Tensor minimum(const Operand& x, const Operand& y) { return pointwise<MinimumOp>(x, y); }
Tensor operator&(const Operand& x, const Operand& y) { return pointwise<AndOp>(x, y); }
Tensor operator|(const Operand& x, const Operand& y) { return pointwise<OrOp>(x, y); }
Tensor operator^(const Operand& x, const Operand& y) { return pointwise<XorOp>(x, y); }
Tensor shiftLeft(const Operand& x, const Operand& y) { return pointwise<ShiftLeftOp>(x, y); }
Tensor shiftRight(const Operand& x, const Operand& y) { return pointwise<ShiftRightOp>(x, y); }
Tensor equal(const Operand& x, const Operand& y) { return pointwise<EqualOp>(x, y); }
Tensor notEqual(const Operand& x, const Operand& y) { return pointwise<NotEqualOp>(x, y); }
Tensor less(const Operand& x, const Operand& y) { return pointwise<LessOp>(x, y); }
Tensor lessEqual(const Operand& x, const Operand& y) { return pointwise<LessEqualOp>(x, y); }

Tensor operator~(const Tensor& x) { return x ^ -1; }

Tensor isFinite(const Tensor& x) { return less(abs(x), std::numeric_limits<double>::infinity()); }

Tensor sign(const Tensor& x) {
  const Tensor positive = cast(less(0, x), x.element());
  return isUnsigned(x.element()) ? positive : positive - cast(less(x, 0), x.element());
}

Tensor select(const Tensor& condition, const Operand& chosen, const Operand& otherwise) {
  expect(chosen.tensor || otherwise.tensor, "select needs a tensor to take its type from");
  return pointwise<SelectOp>(condition, chosen, otherwise);
}

Tensor sloped(const Tensor& x, const Tensor& slope) {
  return pointwise(SlopedOp::getOperationName(), {x, slope});
}

Tensor cast(const Tensor& x, mlir::Type element) {
  return x.element() == element ? x : x.builder().apply<CastOp>({x}, {}, x.type().with(element));
}

Tensor checked(const Tensor& x, const Size& lower, const Size& upper, llvm::StringRef what,
               llvm::StringRef message) {
  Builder& b = x.builder();
  // The message names the inputs that the value comes from.
  llvm::SmallVector<llvm::StringRef> inputs;
  llvm::SetVector<Operation*> sources;
  sources.insert(producerOf(x.value()));
  for (size_t next = 0; next < sources.size(); ++next) {
    if (auto input = llvm::dyn_cast<InputOp>(sources[next])) inputs.push_back(input.getName());
    for (Value operand : sources[next]->getOperands()) {
      const bool exact = !isFloat(typeOf(operand).getElement());
      if (exact || operand.getDefiningOp<InputOp>()) sources.insert(producerOf(operand));
    }
  }
  const mlir::Attribute names = inputs.empty() ? nullptr : b.getStrArrayAttr(inputs);
  const mlir::Attribute whole = message.empty() ? nullptr : b.getStringAttr(message);
  return b.apply<CheckOp>(
      {x},
      {{"what", what}, {"lower", lower}, {"upper", upper}, {"inputs", names}, {"message", whole}});
}

Tensor randomUniform(Builder& b, TensorType type, int64_t stream, llvm::ArrayRef<Tensor> trips) {
  Tensor key = pointwise<RandomBitsOp>(pointwise<RandomBitsOp>(seed(b), stepCounter(b)),
                                       static_cast<double>(stream));
  for (const Tensor& trip : trips) key = pointwise<RandomBitsOp>(key, trip);
  const Tensor place = reshape(iota(b, type.elements()), type.getShape());
  const int digits =
      static_cast<int>(llvm::cast<mlir::FloatType>(type.getElement()).getFPMantissaWidth());
  const Tensor bits = pointwise<RandomBitsOp>(key, place) & (std::ldexp(1.0, digits) - 1);
  return cast(cast(bits, digits < 32 ? b.getI32Type() : b.getI64Type()), type.getElement()) *
         std::ldexp(1.0, -digits);
}

Tensor keyOfUniform(const Tensor& x) {
  Builder& b = x.builder();
  constexpr int kDigits = std::numeric_limits<float>::digits;
  auto scaled = x.value().getDefiningOp<MulOp>();
  if (!scaled || !x.element().isF32() ||
      constantValue(b(scaled.getRhs())) != std::ldexp(1.0, -kDigits))
    return {};
  auto real = scaled.getLhs().getDefiningOp<CastOp>();
  auto narrow = real ? real.getOperand().getDefiningOp<CastOp>() : nullptr;
  auto masked = narrow ? narrow.getOperand().getDefiningOp<AndOp>() : nullptr;
  auto bits = masked ? masked.getLhs().getDefiningOp<RandomBitsOp>() : nullptr;
  const bool same = bits && narrow.getType().getElement().isInteger(32) &&
                    constantValue(b(masked.getRhs())) == std::ldexp(1.0, kDigits) - 1 &&
                    b(bits.getLhs()).rank() == 0 && isIota(b(bits.getRhs())) &&
                    b(bits.getRhs()).shape() == x.shape();
  return same ? b(bits.getLhs()) : Tensor();
}

Tensor afterDraws(const Tensor& keys, const Size& draws) {
  return keys + sizeLike(keys, draws) * sizeLike(keys, static_cast<int64_t>(kSplitMixStep));
}

Tensor randomStreams(const Tensor& key, const Size& rows, const Size& length) {
  const Tensor step = sizeLike(key, static_cast<int64_t>(kSplitMixStep));
  return key + iota(key.builder(), rows) * (sizeLike(key, length) * step);
}

}  // namespace lockstep

#define GET_OP_CLASSES
#include "ops/pointwise.cc.inc"
