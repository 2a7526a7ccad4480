// The rows are multiplied by zero, and not replaced by it, so that a NaN in one still spoils the
// gradients as it does in PyTorch.

#include "ops/patterns/unused_rows.h"

#include "ops/contraction_ops.h"
#include "ops/core/addressing.h"
#include "ops/core/blocks.h"
#include "ops/patterns/row_liveness.h"
#include "ops/pointwise.h"
#include "ops/pointwise_ops.h"
#include "ops/program.h"
#include "ops/view_ops.h"
#include "ops/views.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// How many columns a tensor's products must have between them to repay the zeroing, if a kernel
// that writes the tensor anyway can do it, and if it takes a copy.
constexpr int64_t kLeastColumns = 128, kLeastColumnsForCopy = 2048;

bool keepsRowsWhole(Operation* op) {
  auto view = llvm::dyn_cast<TransposeOp>(op);
  return view ? view.getOrder().back() + 1 == view.getType().rank() : llvm::isa<ReshapeOp>(op);
}

int64_t columnsMadeFrom(Value value) {
  int64_t columns = 0;
  for (mlir::OpOperand& use : value.getUses()) {
    Operation* user = use.getOwner();
    if (keepsRowsWhole(user)) columns += columnsMadeFrom(user->getResult(0));
    if (llvm::isa<MatMulOp>(user) && use.getOperandNumber() == 0)
      columns += typeOf(user->getResult(0)).getShape().back().constant().value_or(0);
  }
  return columns;
}

bool isWorthZeroing(Value value) {
  if (!typeOf(value).getElement().isF32() || keepsRowsWhole(producerOf(value))) return false;
  Operation* maker = producerOf(baseOf(value));
  // A ReLU is usually no kernel, but part of the product before it.
  const bool fuses = maker->hasTrait<Pointwise>() && !llvm::isa<ReluOp>(maker);
  return columnsMadeFrom(value) >= (fuses ? kLeastColumns : kLeastColumnsForCopy);
}

// A mask is made at the end of the block, and often from what comes late too, as the labels do.
// This repeats its ops earlier. No op moves above the definition of a size, or above a check of
// sizes that came before it.
class Hoister {
 public:
  // Must see the block before the masks are added.
  explicit Hoister(mlir::Block& block) {
    int64_t barriers = 0;
    for (auto [number, op] : llvm::enumerate(block)) {
      const auto own = static_cast<int64_t>(number);
      if (llvm::isa<DefinesSize>(op)) lastDefinition_ = own;
      barriers += llvm::isa<RequireOp, GuardOp>(op) ? 1 : 0;
      places_[&op] = {own, barriers};
    }
  }

  // `value` as it can be had just after `place`, where the builder stands, and without the result
  // of `place`; or null. Each call's place must come after the last one's.
  Value after(Builder& b, Operation* place, Value value) {
    if (const Value copy = copies_.lookup(value)) return copy;
    Operation* op = producerOf(value);
    if (op == place) return {};
    const auto own = places_.find(op);
    const Place here = places_.at(place);
    if (own != places_.end() && own->second.number <= here.number) return value;
    if (here.number < lastDefinition_ ||
        (own != places_.end() && own->second.barriers != here.barriers) ||
        op->hasTrait<MayFail>() || !llvm::isa<Elemental, View, Reduces>(op))
      return {};
    llvm::SmallVector<Value> operands;
    for (const Value operand : op->getOperands()) {
      if (!operands.emplace_back(after(b, place, operand))) return {};
    }
    Operation* copy = b.clone(*op);
    copy->setOperands(operands);
    return copies_[value] = copy->getResult(0);
  }

 private:
  struct Place {
    int64_t number;
    int64_t barriers;  // how many checks there are up to here
  };

  llvm::DenseMap<Operation*, Place> places_;
  llvm::DenseMap<Value, Value> copies_;
  int64_t lastDefinition_ = -1;
};

}  // namespace

void zeroUnusedRows(Builder& b, mlir::Block& block) {
  const std::vector<Operation*> ops = ownOps(block);
  Hoister hoister(block);
  const llvm::DenseMap<Value, RowMask> live = findLiveRows(b, block);
  for (Operation* op : ops) {
    const auto found = op->getNumResults() > 0 ? live.find(op->getResult(0)) : live.end();
    if (found == live.end() || !isWorthZeroing(found->first)) continue;
    Value value = found->first;
    const Tensor x = b(value);
    RowMask rows = found->second;
    b.moveAfter(op);
    rows.flags = hoister.after(b, op, rows.flags);
    const Tensor kept = rows.flags ? rows.alongAxes(b, x.shape()) : Tensor();
    if (!kept || kept.rank() == x.rank()) continue;
    Shape shape(kept.shape());
    shape.resize(x.rank(), 1);
    const Value zeroed = (x * cast(reshape(kept, shape), x.element())).value();
    value.replaceAllUsesExcept(zeroed, zeroed.getDefiningOp());
  }
  removeDeadOps(block);
}

}  // namespace lockstep
