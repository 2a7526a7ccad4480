#include "ops/generators.h"

#include <cmath>

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "ops/core/scalars.h"
#include "ops/generator_ops.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/generators.cc.inc"

namespace lockstep {
namespace {

mlir::TypedAttr integerAttr(mlir::Type element, int64_t value) {
  if (isBool(element)) value = static_cast<int64_t>(value != 0);
  const unsigned width = element.getIntOrFloatBitWidth();
  return mlir::IntegerAttr::get(scalarType(element), llvm::APInt(64, value).trunc(width));
}

}  // namespace

void addGeneratorOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/generators.cc.inc"
      >();
}

mlir::TypedAttr numberAttr(mlir::Type element, double value) {
  if (isFloat(element)) return mlir::FloatAttr::get(element, value);
  if (isBool(element)) return integerAttr(element, static_cast<int64_t>(value != 0));
  expect(std::abs(value) <= 0x1p63, std::to_string(value) + " does not fit in " + nameOf(element));
  return integerAttr(element, value == 0x1p63 ? INT64_MAX : static_cast<int64_t>(value));
}

bool isNumber(mlir::TypedAttr attribute, mlir::Type element) {
  return llvm::isa<mlir::FloatAttr, mlir::IntegerAttr>(attribute) &&
         attribute.getType() == (isFloat(element) ? element : scalarType(element));
}

// ------------------------------------------------------------------------------------- constant

void ConstantOp::inferShapes(ShapeInference& s) {
  expect(isNumber(getValue(), s.declared().getElement()), "the value has another type");
  s.result(s.declared());
}

ShardingRule ConstantOp::shardingRule() { return ShardingRule::alike(0, getType().rank()); }

mlir::Value ConstantOp::emitElement(Emitter& e, llvm::ArrayRef<Size>) {
  const mlir::Type element = getType().getElement();
  if (!isHalf(element)) return e.make<mlir::arith::ConstantOp>(getValue());
  const llvm::APInt bits = llvm::cast<mlir::FloatAttr>(getValue()).getValue().bitcastToAPInt();
  return e.make<mlir::arith::ConstantOp>(mlir::IntegerAttr::get(scalarType(element), bits));
}

Tensor constant(Builder& b, TensorType type, double value) {
  return b.apply<ConstantOp>({}, {{"value", numberAttr(type.getElement(), value)}}, type);
}

Tensor identityOf(Builder& b, TensorType type, Reduction reduction) {
  if (reduction == Reduction::Sum) return constant(b, type, 0);
  if (reduction == Reduction::Product) return constant(b, type, 1);
  const bool least = reduction == Reduction::Max;
  const mlir::Type element = type.getElement();
  if (isFloat(element)) return constant(b, type, least ? -HUGE_VAL : HUGE_VAL);
  if (isUnsigned(element)) return sizeValue(b, type, least ? 0 : -1);
  const unsigned width = element.getIntOrFloatBitWidth();
  return sizeValue(b, type, least ? llvm::minIntN(width) : llvm::maxIntN(width));
}

std::optional<double> constantValue(const Tensor& x) {
  auto op = x.value().getDefiningOp<ConstantOp>();
  if (!op) return std::nullopt;
  if (auto real = llvm::dyn_cast<mlir::FloatAttr>(op.getValue())) return real.getValueAsDouble();
  const llvm::APInt bits = llvm::cast<mlir::IntegerAttr>(op.getValue()).getValue();
  if (bits.getSignificantBits() > 53) return std::nullopt;
  return bits.roundToDouble(!isUnsigned(x.element()));
}

// ----------------------------------------------------------------------------------------- size

void SizeOp::inferShapes(ShapeInference& s) { s.result(s.declared()); }

ShardingRule SizeOp::shardingRule() { return ShardingRule::alike(0, getType().rank()); }

Tensor SizeOp::simplify(Builder& b) {
  return getValue().isConstant() ? sizeValue(b, getType(), getValue()) : Tensor();
}

mlir::Value SizeOp::emitElement(Emitter& e, llvm::ArrayRef<Size>) {
  return Scalars(e.builder(), e.location(), e.builder().getI64Type())
      .cast(e.valueOf(getValue()), getType().getElement());
}

Tensor sizeValue(Builder& b, TensorType type, const Size& value) {
  if (!value.isConstant()) return b.apply<SizeOp>({}, {{"value", value}}, type);
  if (isFloat(type.getElement())) return constant(b, type, static_cast<double>(value.offset()));
  return b.apply<ConstantOp>({}, {{"value", integerAttr(type.getElement(), value.offset())}}, type);
}

std::optional<Size> symbolicValue(const Tensor& x) {
  auto op = x.value().getDefiningOp<SizeOp>();
  return op ? std::optional(op.getValue()) : std::nullopt;
}

Tensor uniformAs(const Tensor& x, llvm::ArrayRef<Size> shape) {
  mlir::Operation* op = x.value().getDefiningOp();
  if (!llvm::isa_and_present<ConstantOp, SizeOp>(op)) return {};
  return x.builder().apply(op->getName().getStringRef(), {}, {{"value", op->getAttr("value")}},
                           x.type().with(shape));
}

// ----------------------------------------------------------------------------------------- iota

void IotaOp::inferShapes(ShapeInference& s) {
  expect(s.declared().rank() == 1 && s.declared().getElement().isInteger(64),
         "an iota is a vector of int64");
  s.result(s.declared());
}

// A rank's part does not start at 0, so it is cut from the whole. That costs nothing once fused.
ShardingRule IotaOp::shardingRule() { return ShardingRule::alike(0, 1, 0); }

mlir::Value IotaOp::emitElement(Emitter& e, llvm::ArrayRef<Size> index) {
  return e.valueOf(index[0]);
}

bool isIota(const Tensor& x) {
  auto view = x.value().getDefiningOp<View>();
  if (view && view.regroupsAxes()) return isIota(x.builder()(view->getOperand(0)));
  return x.value().getDefiningOp<IotaOp>() != nullptr;
}

Tensor iota(Builder& b, llvm::ArrayRef<Size> shape, int64_t axis) {
  if (axis < 0) axis += std::ssize(shape);
  expect(axis >= 0 && axis < std::ssize(shape), "there is no such axis in " + str(shape));
  Axes others = ShardingRule::sequence(std::ssize(shape));
  others.erase(others.begin() + axis);
  return broadcast(b.apply<IotaOp>({}, {}, checkedType(b.getI64Type(), shape[axis])), shape,
                   others);
}

}  // namespace lockstep
