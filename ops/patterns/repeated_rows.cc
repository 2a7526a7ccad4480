#include "ops/patterns/repeated_rows.h"

#include "ops/contraction_ops.h"
#include "ops/contractions.h"
#include "ops/generators.h"
#include "ops/indexing.h"
#include "ops/indexing_ops.h"
#include "ops/pointwise.h"
#include "ops/pointwise_ops.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"
#include "ops/views.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// Whether the view only rearranges whole runs of the last axis.
bool keepsRows(Operation* op) {
  if (!llvm::isa_and_present<ReshapeOp, TransposeOp>(op)) return false;
  const TensorType from = typeOf(op->getOperand(0));
  const TensorType to = typeOf(op->getResult(0));
  if (from.rank() == 0 || to.rank() == 0) return false;
  auto turned = llvm::dyn_cast<TransposeOp>(op);
  return turned ? turned.getOrder().back() == to.rank() - 1
                : from.getShape().back() == to.getShape().back();
}

// Which row of a table each row of a matrix is.
class Picks {
 public:
  // Only the run knows whether there are more picks than rows. A larger table seldom has that many,
  // and a narrower one makes the product about as quick as moving its result.
  static bool suits(TensorType table) {
    constexpr int64_t kMostRows = 1024, kLeastWidth = 64;
    if (table.rank() != 2 || !table.getElement().isF32()) return false;
    const int64_t rows = table.dim(0).constant().value_or(0);
    return rows > 0 && rows <= kMostRows && table.dim(1).constant().value_or(0) >= kLeastWidth;
  }
  static bool mayRepeat(TensorType table, const Size& picks) {
    return suits(table) && picks.constant().value_or(INT64_MAX) >= 2 * *table.dim(0).constant();
  }

  // Each row of the table gets a slot, unless the picks are fewer: then each of those does. So no
  // product grows, whatever the batch's size.
  Picks(const Tensor& index, const Size& rows)
      : b_(index.builder()), count_(index.dim(0)), slots_(min(rows, count_)) {
    const Tensor many = lessEqual(sizeLike(index, rows), sizeLike(index, count_));
    const Tensor valid = lessEqual(0, index) & less(index, sizeLike(index, rows));
    slot_ = select(valid, select(many, index, iota(b_, count_)), -1);
    row_ = scatter(constant(b_, index.type().with(Shape{slots_}), -1), slot_, index, 0, 0, {});
  }

  // A row that nothing picks stays out of it, since it may hold a NaN.
  Tensor read(const Tensor& table) const { return gather(table, row_, 0); }
  Tensor addTo(const Tensor& table, const Tensor& bySlot) const {
    return scatter(table, row_, bySlot, 0, 0, Reduction::Sum);
  }

  Tensor spread(const Tensor& bySlot) const { return gather(bySlot, slot_, 0); }
  // A scatter adds one term after another, so long sums are taken in runs.
  Tensor total(const Tensor& byPick) const {
    constexpr int64_t kRun = 4096;
    const Size runs = ceilDiv(count_, kRun);
    const Tensor first = iota(b_, count_) / kRun * sizeLike(slot_, slots_);
    const Tensor zeros = constant(b_, byPick.type().with(Shape{runs * slots_, byPick.dim(1)}), 0);
    const Tensor sums =
        scatter(zeros, select(less(slot_, 0), -1, first + slot_), byPick, 0, 0, Reduction::Sum);
    return sum(reshape(sums, {runs, slots_, byPick.dim(1)}), 0);
  }

 private:
  Builder& b_;
  Size count_, slots_;
  Tensor slot_;  // of each pick, or -1
  Tensor row_;   // in each slot, or -1
};

bool isPlain(MatMulOp op) { return op && op.getType().rank() == 2 && !op.getRelu(); }

// The table and the index of which `x` is made. The index has x's axes but the last.
std::optional<std::pair<Tensor, Tensor>> pickedRows(const Tensor& x) {
  Builder& b = x.builder();
  Operation* op = x.value().getDefiningOp();
  if (auto pick = llvm::dyn_cast_if_present<GatherOp>(op)) {
    if (pick.getAxis() != 0 ||
        !Picks::mayRepeat(typeOf(pick.getOperand()), typeOf(pick.getIndex()).elements()))
      return std::nullopt;
    return std::pair(b(pick.getOperand()), b(pick.getIndex()));
  }
  auto picked = keepsRows(op) ? pickedRows(b(op->getOperand(0))) : std::nullopt;
  if (!picked) return std::nullopt;
  auto turned = llvm::dyn_cast<TransposeOp>(op);
  picked->second = turned ? transpose(picked->second, turned.getOrder().drop_back())
                          : reshape(picked->second, x.shape().drop_back());
  return picked;
}

Tensor productOfPicks(Builder& b, MatMulOp op) {
  const auto picked = pickedRows(b(op.getLhs()));
  if (!picked) return {};
  const auto& [table, index] = *picked;
  const Picks picks(index, table.dim(0));
  const Tensor result = picks.spread(matmul(picks.read(table), b(op.getRhs())));
  return op.getBias() ? result + broadcastTo(b(op.getBias()), result.shape()) : result;
}

// The gradient of the weight, which is transposed unless the picks are on the right.
Tensor productOverPicks(Builder& b, MatMulOp op) {
  if (op.getBias()) return {};
  const Tensor right = b(op.getRhs());
  auto turned = op.getLhs().getDefiningOp<TransposeOp>();
  if (!turned || turned.getOrder().front() == 0) return {};
  const auto onRight = pickedRows(right);
  const auto picked = onRight ? onRight : pickedRows(b(turned.getOperand()));
  if (!picked) return {};
  const auto& [table, index] = *picked;
  const Picks picks(index, table.dim(0));
  return onRight ? matmul(swapAxes(picks.total(b(turned.getOperand())), 0, 1), picks.read(table))
                 : matmul(swapAxes(picks.read(table), 0, 1), picks.total(right));
}

// Whether `x` is a sum of products, which nothing else needs.
bool isOnlyProducts(Value x) {
  Operation* op = x.getDefiningOp();
  if (!op || !x.hasOneUse()) return false;
  if (llvm::isa<AddOp>(op) || keepsRows(op)) return llvm::all_of(op->getOperands(), isOnlyProducts);
  auto product = llvm::dyn_cast<MatMulOp>(op);
  return isPlain(product) && !product.getBias();
}

// Adds the rows of such a sum to those of the table that `index` names.
Tensor addProducts(const Tensor& table, const Tensor& index, Value x) {
  Builder& b = table.builder();
  Operation* op = x.getDefiningOp();
  const Value first = op->getOperand(0);
  if (llvm::isa<AddOp>(op))
    return addProducts(addProducts(table, index, first), index, op->getOperand(1));
  if (auto turned = llvm::dyn_cast<TransposeOp>(op))
    return addProducts(table, transpose(index, inverse(turned.getOrder().drop_back())), first);
  if (llvm::isa<ReshapeOp>(op))
    return addProducts(table, reshape(index, typeOf(first).getShape().drop_back()), first);
  const Picks picks(index, table.dim(0));
  return picks.addTo(table, matmul(picks.total(b(first)), b(op->getOperand(1))));
}

}  // namespace

Tensor withoutRepeatedRows(Builder& b, Operation* op) {
  if (auto product = llvm::dyn_cast<MatMulOp>(op); isPlain(product)) {
    const Tensor result = productOfPicks(b, product);
    return result ? result : productOverPicks(b, product);
  }
  auto rows = llvm::dyn_cast<ScatterOp>(op);
  if (!rows || rows.getKind() != "sum" || rows.getAxis() != 0 ||
      !Picks::mayRepeat(rows.getType(), typeOf(rows.getIndex()).elements()) ||
      !isOnlyProducts(rows.getUpdates()))
    return {};
  return addProducts(b(rows.getBase()), b(rows.getIndex()), rows.getUpdates());
}

}  // namespace lockstep
