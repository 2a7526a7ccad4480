#include "ops/core/addressing.h"

#include "ops/core/interfaces.h"
#include "ops/size/facts.h"

namespace lockstep {

mlir::Value baseOf(mlir::Value value) {
  while (auto view = value.getDefiningOp<View>()) value = view->getOperand(0);
  return value;
}

mlir::Value viewOn(mlir::OpBuilder& b, mlir::Operation* view, mlir::Value operand) {
  mlir::Operation* repeated = b.clone(*view);
  repeated->setOperand(0, operand);
  repeated->getResult(0).setType(typeOf(view->getResult(0)).with(typeOf(operand).getElement()));
  return repeated->getResult(0);
}

mlir::Value viewedLike(mlir::OpBuilder& b, mlir::Value value, mlir::Value base) {
  auto view = value.getDefiningOp<View>();
  return view ? viewOn(b, view, viewedLike(b, view->getOperand(0), base)) : base;
}

Size addressOf(mlir::Value value, llvm::ArrayRef<Size> index) {
  Shape source(index);
  for (; auto view = value.getDefiningOp<View>(); value = view->getOperand(0)) {
    source = view.sourceIndex(source);
  }
  return linearize(source, typeOf(value).getShape());
}

std::optional<Strided> stridesOf(mlir::Value value) {
  Facts facts = Facts::insideLoops();
  Shape index;
  for (const Size& extent : typeOf(value).getShape()) {
    const std::string name = "$" + std::to_string(index.size());
    facts.addIndex(name, extent);
    index.push_back(extent == 1 ? Size(0) : Size::symbol(name));
  }
  Strided strided{.offset = facts.simplify(addressOf(value, index))};
  for (const Size& i : index) {
    auto parts = i == 0 ? std::pair(i, strided.offset) : strided.offset.linearIn(i.asAtom());
    if (!parts) return std::nullopt;
    strided.strides.push_back(parts->first);
    strided.offset = parts->second;
  }
  return strided;
}

bool isDense(mlir::Value value) {
  const TensorType type = typeOf(value);
  const mlir::Value base = baseOf(value);
  if (base == value) return true;
  if (type.elements() != typeOf(base).elements()) return false;
  const Size position = Size::symbol("$");
  return type.elements() == 1 || type.elements() == 0 ||
         addressOf(value, delinearize(position, type.getShape())) == position;
}

Axes memoryOrder(mlir::Value value, int* still) {
  const TensorType type = typeOf(value);
  Shape index(type.rank());
  const int64_t origin = addressOf(value, index).typical();
  Axes moving;
  Axes steps;
  for (int64_t axis = 0; axis < type.rank(); ++axis) {
    index[axis] = 1;
    steps.push_back(type.dim(axis) == 1 ? 0 : std::abs(addressOf(value, index).typical() - origin));
    index[axis] = 0;
    if (steps.back() != 0) moving.push_back(axis);
  }
  Axes sorted = moving;
  llvm::stable_sort(sorted, [&](int64_t a, int64_t b) { return steps[a] > steps[b]; });
  Axes order = ShardingRule::sequence(type.rank());
  for (auto [place, axis] : llvm::zip(moving, sorted)) order[place] = axis;
  if (still) *still = static_cast<int>(order.size() - moving.size());
  return order;
}

}  // namespace lockstep
