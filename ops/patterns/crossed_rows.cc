#include "ops/patterns/crossed_rows.h"
#include "ops/contraction_ops.h"
#include "ops/core/addressing.h"
#include "ops/view_ops.h"
#include "ops/views.h"

namespace lockstep {
namespace {

struct Crossing {
  bool operator==(const Crossing&) const = default;

  Shape extents;  // of the merged axes, without those of 1
  Axes order;     // in which they lie
};

struct Crossed {
  Crossing crossing;
  Tensor straight;  // the matrix with its rows in that order
};

std::optional<Crossed> crossedRows(const Tensor& matrix) {
  mlir::Value merged = matrix.value();
  while (auto view = merged.getDefiningOp<ReshapeOp>()) merged = view.getOperand();
  if (matrix.rank() != 2 || merged == matrix.value() || matrix.elements() == 0) return std::nullopt;
  Tensor x = matrix.builder()(merged);
  // The axis in which the rows end may hold some of the columns too.
  Shape shape;
  for (const Size& extent : x.shape()) {
    const std::optional<Size> left = exactDiv(matrix.dim(0), product(shape));
    if (!left || *left == 1) break;
    shape.push_back(exactDiv(extent, *left) ? *left : extent);
  }
  if (product(shape) != matrix.dim(0)) return std::nullopt;
  const int64_t count = std::ssize(shape);
  if (x.shape().take_front(count) != llvm::ArrayRef(shape)) {
    shape.push_back(matrix.dim(1));
    x = reshape(x, shape);
  }

  Axes order = memoryOrder(x.value());
  llvm::erase_if(order, [&](int64_t axis) { return axis >= count; });
  Crossing crossing;
  for (int64_t axis = 0; axis < count; ++axis) {
    if (x.dim(axis) != 1) crossing.extents.push_back(x.dim(axis));
    if (x.dim(order[axis]) != 1)
      crossing.order.push_back(order[axis] -
                               llvm::count(x.shape().take_front(order[axis]), Size(1)));
  }
  if (llvm::is_sorted(crossing.order)) return std::nullopt;
  for (int64_t axis = count; axis < x.rank(); ++axis) order.push_back(axis);
  return Crossed{crossing, reshape(transpose(x, order), matrix.shape())};
}

// Otherwise the copy would only move from the operand to the result.
bool takesApart(mlir::Operation* user, llvm::ArrayRef<Size> extents) {
  if (!llvm::isa<ReshapeOp>(user)) return false;
  const llvm::ArrayRef<Size> shape = typeOf(user->getResult(0)).getShape();
  return llvm::all_of(llvm::seq<size_t>(1, extents.size()), [&](size_t taken) {
    return llvm::any_of(llvm::seq<size_t>(1, shape.size()), [&](size_t given) {
      return product(extents.take_front(taken)) == product(shape.take_front(given));
    });
  });
}

Tensor multiply(Builder& b, MatMulOp op, const Tensor& left, const Tensor& right) {
  mlir::Operation* made = b.clone(*op);
  made->setOperands(0, 2, {left.value(), right.value()});
  return b(made->getResult(0));
}

// The result's rows are crossed as the operand's were.
Tensor alongRows(Builder& b, MatMulOp op) {
  const std::optional<Crossed> left = crossedRows(b(op.getLhs()));
  if (!left || !llvm::all_of(op->getUsers(), [&](mlir::Operation* user) {
        return takesApart(user, left->crossing.extents);
      }))
    return {};
  auto [extents, order] = left->crossing;
  extents.push_back(op.getType().dim(1));
  order.push_back(std::ssize(order));
  const Shape lying = llvm::map_to_vector<4>(order, [&](int64_t axis) { return extents[axis]; });
  const Tensor result = multiply(b, op, left->straight, b(op.getRhs()));
  return reshape(transpose(reshape(result, lying), inverse(order)), result.shape());
}

// As in the gradient of a weight, which sums over the rows of both.
Tensor overRows(Builder& b, MatMulOp op) {
  auto turned = op.getLhs().getDefiningOp<TransposeOp>();
  const std::optional<Crossed> left = turned ? crossedRows(b(turned.getOperand())) : std::nullopt;
  const std::optional<Crossed> right = left ? crossedRows(b(op.getRhs())) : std::nullopt;
  if (!left || !right || left->crossing != right->crossing) return {};
  return multiply(b, op, transpose(left->straight, turned.getOrder()), right->straight);
}

}  // namespace

Tensor MatMulOp::followLayout(Builder& b) {
  const Tensor result = alongRows(b, *this);
  return result ? result : overRows(b, *this);
}

Tensor uncrossedFor(const Tensor& x, llvm::ArrayRef<int64_t> axes) {
  const std::optional<Crossed> crossed =
      llvm::is_contained(axes, 0) ? crossedRows(x) : std::nullopt;
  return crossed ? crossed->straight : x;
}

}  // namespace lockstep
