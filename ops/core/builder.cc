#include "ops/core/builder.h"

#include "llvm/ADT/STLExtras.h"
#include "mlir/IR/Diagnostics.h"
#include "ops/core/interfaces.h"

namespace lockstep {

int64_t Tensor::axis(int64_t axis) const {
  expect(axis >= -rank() && axis < rank(),
         "a tensor of rank " + llvm::Twine(rank()) + " has no axis " + llvm::Twine(axis));
  return axis < 0 ? axis + rank() : axis;
}

void replace(mlir::Operation* op, llvm::ArrayRef<Tensor> results) {
  for (auto [old, result] : llvm::zip_equal(op->getResults(), results))
    old.replaceAllUsesWith(result.value());
  op->erase();
}

llvm::SmallVector<mlir::NamedAttribute> attributes(mlir::MLIRContext* context,
                                                   llvm::ArrayRef<Field> fields) {
  mlir::Builder b(context);
  auto convert = [&]<typename T>(const T& value) -> mlir::Attribute {
    if constexpr (std::is_same_v<T, int64_t>) return b.getI64IntegerAttr(value);
    if constexpr (std::is_same_v<T, llvm::StringRef>) return b.getStringAttr(value);
    if constexpr (std::is_same_v<T, Size>) return SizeAttr::get(context, value);
    if constexpr (std::is_same_v<T, Shape>) return ShapeAttr::get(context, value);
    if constexpr (std::is_same_v<T, Condition>) return ConditionAttr::get(context, value);
    if constexpr (std::is_same_v<T, llvm::ArrayRef<int64_t>>) return b.getDenseI64ArrayAttr(value);
    if constexpr (std::is_same_v<T, mlir::Attribute>) return value;
  };
  llvm::SmallVector<mlir::NamedAttribute> result;
  for (const Field& field : fields) {
    if (mlir::Attribute value = std::visit(convert, field.value)) {
      result.push_back(b.getNamedAttr(field.name, value));
    }
  }
  return result;
}

TensorType checkedType(mlir::Type element, llvm::ArrayRef<Size> shape) {
  mlir::MLIRContext* context = element.getContext();
  auto silent = [] { return mlir::InFlightDiagnostic(); };
  if (auto type = TensorType::getChecked(silent, context, element, Shape(shape), Placement())) {
    return type;
  }
  throw ProgramError("there can be no tensor of shape " + str(shape));
}

void Builder::moveBefore(mlir::Operation* op) {
  setInsertionPoint(op);
  location_ = op->getLoc();
}

void Builder::moveAfter(mlir::Operation* op) {
  setInsertionPointAfter(op);
  location_ = op->getLoc();
}

mlir::Operation* Builder::make(llvm::StringRef name, mlir::ValueRange operands,
                               llvm::ArrayRef<mlir::NamedAttribute> attributes,
                               mlir::TypeRange declared) {
  mlir::Operation* op =
      create(mlir::OperationState(location_, name, operands, declared, attributes));
  if (!llvm::isa<Shaped>(op)) return op;
  try {
    const ShapeInference inference(op);
    for (auto [result, type] : llvm::zip(op->getResults(), inference.results())) {
      result.setType(type);
    }
  } catch (const ProgramError&) {
    op->erase();
    throw;
  }
  return op;
}

Tensor Builder::apply(llvm::StringRef name, llvm::ArrayRef<Tensor> operands,
                      llvm::ArrayRef<Field> fields, TensorType declared) {
  llvm::SmallVector<mlir::Value> values;
  for (const Tensor& operand : operands) {
    expect(static_cast<bool>(operand), "an operand of " + name + " is missing");
    values.push_back(operand.value());
  }
  const mlir::Type type = declared ? declared : operands.front().type();
  return {*this, make(name, values, attributes(context, fields), type)->getResult(0)};
}

}  // namespace lockstep
