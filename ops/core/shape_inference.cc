#include "ops/core/shape_inference.h"

#include "ops/core/interfaces.h"

namespace lockstep {

mlir::LogicalResult ProgramError::reportAt(mlir::Location location) const {
  mlir::InFlightDiagnostic error = mlir::emitError(location, what());
  if (const llvm::StringRef remedy = remedy_.what(); !remedy.empty()) error.attachNote() << remedy;
  return error;
}

std::string nameOf(mlir::Type element) {
  if (isBool(element)) return "bool";
  if (element.isBF16()) return "bfloat16";
  const char* family = isFloat(element) ? "float" : isUnsigned(element) ? "uint" : "int";
  return family + std::to_string(element.getIntOrFloatBitWidth());
}

ShapeInference::ShapeInference(mlir::Operation* op) : op_(op) {
  llvm::cast<Shaped>(op).inferShapes(*this);
}

void ShapeInference::result(mlir::Type element, llvm::ArrayRef<Size> shape) {
  Shape known(shape);
  for (Size& size : known) {
    if (size.isUnknown()) size = Size::unknown();
  }
  result(checkedType(element, known));
}

void ShapeInference::require(const Condition& condition, Reason reason) {
  bool unknown = false;
  condition.forEachSize([&](const Size& size) { unknown |= size.isUnknown(); });
  if (unknown) return;
  if (condition.isComparison() && (condition.lhs - condition.rhs).isConstant()) {
    if (condition.evaluate([](llvm::StringRef) { return 0; })) return;
    throw ProgramError(reason());
  }
  requirements_.push_back({condition, reason()});
}

Size ShapeInference::same(const Size& a, const Size& b, Reason reason) {
  if (a == b) return a;
  require(equal(a, b), reason);
  return a.isUnknown() || b.isConstant() ? b : a;
}

Shape ShapeInference::same(llvm::ArrayRef<Size> a, llvm::ArrayRef<Size> b, Reason reason) {
  if (a.size() != b.size()) throw ProgramError(reason());
  Shape shape;
  for (auto [x, y] : llvm::zip(a, b)) shape.push_back(same(x, y, reason));
  return shape;
}

Shape ShapeInference::broadcast(llvm::ArrayRef<Size> a, llvm::ArrayRef<Size> b) {
  Shape shape(a.size() >= b.size() ? a : b);
  for (auto [x, y, size] : llvm::zip(llvm::reverse(a), llvm::reverse(b), llvm::reverse(shape))) {
    if (x == 1 || y == 1) {
      size = x == 1 ? y : x;
    } else {
      size = same(x, y, [&] { return str(a) + " and " + str(b) + " must broadcast together"; });
    }
  }
  return shape;
}

void ShapeInference::expectAxis(int64_t axis, int64_t rank) const {
  expect(axis >= 0 && axis < rank,
         "a tensor of rank " + llvm::Twine(rank) + " has no axis " + llvm::Twine(axis));
}

void ShapeInference::expectAxes(llvm::ArrayRef<int64_t> axes, int64_t rank) const {
  for (int64_t axis : axes) expectAxis(axis, rank);
  expect(std::ranges::adjacent_find(axes, std::greater_equal()) == axes.end(),
         "axes must be distinct and ascending");
}

void ShapeInference::expectSameElements(unsigned first, unsigned second) const {
  const mlir::Type a = operand(first).getElement();
  const mlir::Type b = operand(second).getElement();
  if (a != b) throw ProgramError("operands hold both " + nameOf(a) + " and " + nameOf(b));
}

mlir::LogicalResult verifyShapes(mlir::Operation* op) {
  try {
    const ShapeInference inference(op);
    expect(inference.results().size() == op->getNumResults(), "wrong number of results");
    for (auto [result, type] : llvm::zip(op->getResults(), inference.results())) {
      const auto inferred = llvm::cast<TensorType>(type);
      auto mayBeEqual = [](const Size& a, const Size& b) {
        return (a - b).constant().value_or(0) == 0;
      };
      if (inferred.getElement() != typeOf(result).getElement() ||
          !std::ranges::equal(inferred.getShape(), typeOf(result).getShape(), mayBeEqual)) {
        throw ProgramError("the result should be " + nameOf(inferred.getElement()) +
                           str(inferred.getShape()));
      }
    }
    return mlir::success();
  } catch (const ProgramError& error) {
    return op->emitError(error.what());
  }
}

}  // namespace lockstep
