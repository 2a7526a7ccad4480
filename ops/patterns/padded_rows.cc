#include "ops/patterns/padded_rows.h"

#include "llvm/ADT/SetVector.h"
#include "ops/generator_ops.h"
#include "ops/generators.h"
#include "ops/padding.h"
#include "ops/patterns/picked_logits.h"
#include "ops/pointwise.h"
#include "ops/reduction_ops.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"
#include "ops/views.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// A loss is far shorter. What goes on, as a residual stream does, is left alone.
constexpr size_t kMostOps = 96;

bool isLongAndShort(const Tensor& x, const Size& length) {
  return x.dim(-1) != length && x.dim(-1).constant().value_or(0) >= kLongRow;
}

// Whether each element of a row of the result comes from the same place in its operands' rows.
bool keepsRows(Operation* op) {
  if (op->hasTrait<Pointwise>()) return !op->hasTrait<ComputedOnce>();
  return llvm::isa<ReshapeOp>(op) && typeOf(op->getOperand(0)).getShape().take_back() ==
                                         typeOf(op->getResult(0)).getShape().take_back();
}

// Computes tensors again at the Builder's place, with anything at all after the end of each row.
class Widener {
 public:
  explicit Widener(const Size& length) : length_(length) {}

  // The same with `filler` there. Null unless `x` comes from rows that were that long.
  Tensor operator()(const Tensor& x, Reduction filler) && {
    const Tensor wide = widen(x);
    if (!fromPadded_ || known_.size() > kMostOps) return {};
    const Tensor place = iota(x.builder(), wide.shape(), -1);
    return select(less(place, sizeLike(place, x.dim(-1))), wide,
                  identityOf(x.builder(), wide.type(), filler));
  }

 private:
  Tensor widen(const Tensor& x) {
    if (const auto [entry, fresh] = known_.try_emplace(x.value()); !fresh) return entry->second;
    const Tensor wide = compute(x);
    return known_[x.value()] = wide;
  }

  Tensor compute(const Tensor& x) {
    Builder& b = x.builder();
    Shape shape(x.shape());
    shape.back() = length_;
    Operation* op = x.value().getDefiningOp();
    if (const Tensor uniform = uniformAs(x, shape)) return uniform;
    if (llvm::isa_and_present<IotaOp>(op)) return iota(b, shape);
    if (auto part = llvm::dyn_cast_if_present<SliceOp>(op);
        part && part.getStart() == 0 && part.getStep() == 1 &&
        part.getOperand().getType().getShape() == llvm::ArrayRef(shape)) {
      fromPadded_ = true;
      return b(part.getOperand());
    }
    if (auto spread = llvm::dyn_cast_if_present<BroadcastOp>(op)) {
      const Tensor under = b(spread.getOperand());
      const bool alongRows = llvm::is_contained(spread.getAxes(), x.rank() - 1);
      return broadcast(alongRows ? under : widen(under), shape, spread.getAxes());
    }
    if (!op || !keepsRows(op) || known_.size() > kMostOps) return pad(x, -1, 0, length_);
    const auto operands =
        llvm::map_to_vector(op->getOperands(), [&](Value y) { return widen(b(y)).value(); });
    Operation* copy = b.clone(*op);
    copy->setOperands(operands);
    copy->getResult(0).setType(x.type().with(shape));
    return b(copy->getResult(0));
  }

  const Size length_;
  llvm::DenseMap<Value, Tensor> known_;
  bool fromPadded_ = false;
};

}  // namespace

Tensor padRows(const Tensor& x, const Size& length) {
  const Tensor wide = isLongAndShort(x, length) ? Widener(length)(x, Reduction::Sum) : Tensor();
  return wide ? wide : pad(x, -1, 0, length);
}

void reduceInPaddedRows(const Tensor& sliced, const Size& length) {
  if (!isLongAndShort(sliced, length)) return;
  Builder& b = sliced.builder();
  llvm::SetVector<Value> rows;
  rows.insert(sliced.value());
  llvm::SmallVector<ReduceOp> reductions;
  llvm::SmallVector<GatherOp> picks;
  for (size_t next = 0; next < rows.size(); ++next) {
    if (rows.size() > kMostOps) return;
    for (Operation* user : rows[next].getUsers()) {
      auto along = llvm::dyn_cast<ReduceOp>(user);
      if (keepsRows(user)) rows.insert(user->getResult(0));
      if (auto pick = llvm::dyn_cast<GatherOp>(user)) picks.push_back(pick);
      if (along && along.getAxes() == llvm::ArrayRef(typeOf(rows[next]).rank() - 1) &&
          !along.getBlock())
        reductions.push_back(along);
    }
  }
  for (const GatherOp pick : picks) {
    if (const Tensor total = pickBySum(b, pick))
      reductions.push_back(total.value().getDefiningOp<ReduceOp>());
  }
  for (ReduceOp op : reductions) {
    b.moveBefore(op);
    if (const Tensor wide = Widener(length)(b(op.getOperand()), op.reduction()))
      op.replaceAllUsesWith(reduce(wide, op.reduction(), -1).value());
  }
}

}  // namespace lockstep
