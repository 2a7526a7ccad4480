// Rewrites a program as one rank of the context or the tensor axis sees it. A split axis gets the
// extent share(rows, mesh.AXIS), so the one program serves any number of ranks, and each ls.reshard
// becomes the collectives of ops/mesh.td. What is left has no placements, and is ready for the next
// axis.
//
// What the forward pass has gathered is gathered again for the backward pass, so that only a rank's
// share of it is kept in between. That starts one library call ahead of its use, which hides it.

#include <set>

#include "mlir/IR/IRMapping.h"
#include "ops/collectives.h"
#include "ops/core/addressing.h"
#include "ops/core/location.h"
#include "ops/mesh.h"
#include "passes/analysis/parameters.h"
#include "passes/passes.h"
#include "passes/sharding/propagation.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

bool isPlaced(Value value) { return !placementOf(value).isReplicated(); }

bool touches(Operation* op, llvm::function_ref<bool(Value)> test) {
  return llvm::any_of(op->getOperands(), test) || llvm::any_of(op->getResults(), test);
}

void noteRepeatedWork(Pass& pass, MeshAxis over) {
  Dependence weighted(isParameter);
  std::set<std::tuple<std::string, unsigned, std::string>> lines;
  for (Operation* op : pass.ops()) {
    if (!llvm::isa<LibraryCall>(op) || touches(op, isPlaced) || !weighted(op->getResult(0)))
      continue;
    const SourceLine source = sourceOf(op->getLoc());
    if (!lines.emplace(source.file, source.line, source.module).second) continue;
    pass.b.setLocation(op->getLoc());
    pass.b.setInsertionPoint(op);
    addNote(pass.b, "every device of the " + nameOf(over) + " axis repeats this work");
  }
}

// Returns the new gathers.
llvm::DenseSet<Operation*> gatherAgain(Pass& pass) {
  llvm::DenseSet<Operation*> repeated;
  llvm::DenseSet<Value> gathered;
  mlir::IRMapping again;
  const auto repeat = [&](auto& self, Value value) -> Value {
    if (!again.contains(value)) {
      Operation* op = value.getDefiningOp();
      if (llvm::isa<View>(op)) self(self, op->getOperand(0));
      repeated.insert(pass.b.clone(*op, again));
    }
    return again.lookup(value);
  };
  bool backward = false;
  Operation* ahead = nullptr;
  for (Operation* op : ownOps(pass.body())) {
    backward |= llvm::isa<OutputOp>(op);
    if (!backward && llvm::isa<ReshardOp>(op) && placementOf(op->getOperand(0)).isSplit())
      gathered.insert(op->getResult(0));
    if (!backward || llvm::isa<View, OutputOp, UpdateOp>(op)) continue;
    pass.b.setInsertionPoint(ahead ? ahead : op);
    if (llvm::isa<LibraryCall>(op)) ahead = op;
    if (llvm::isa<DefinesSize>(op)) ahead = nullptr;
    for (Operation* user : withInnerOps(op)) {
      for (mlir::OpOperand& operand : user->getOpOperands()) {
        if (operand.get().getParentBlock() == &pass.body() &&
            gathered.contains(baseOf(operand.get())))
          operand.set(repeat(repeat, operand.get()));
      }
    }
  }
  removeDeadOps(pass.body());
  return repeated;
}

class Partitioner {
 public:
  Partitioner(Pass& pass, MeshAxis over)
      : pass_(pass), b_(pass.b), over_(over), repeated_(gatherAgain(pass)) {}

  void run() {
    const std::vector<Operation*> ops = pass_.ops();
    for (Operation* op : ops) {
      if (auto state = llvm::dyn_cast<StateOp>(op); state && isPlaced(state)) divide(state);
      for (const Value result : op->getResults()) localize(result);
      for (mlir::Block* body : bodiesOf(op)) {
        for (const Value argument : body->getArguments()) localize(argument);
      }
    }
    // Backwards, so that an op's operands are still the values whose placements were noted.
    const auto placed = [&](Value x) { return placed_.at(x); };
    const auto isSplit = [&](Value x) { return placed(x).getPlacement().isSplit(); };
    for (Operation* op : llvm::reverse(ops)) {
      b_.moveBefore(op);
      if (auto reshard = llvm::dyn_cast<ReshardOp>(op)) {
        op->use_empty() ? op->erase() : replace(op, lower(reshard));
      } else if (auto rule = llvm::dyn_cast<Divisible>(op); rule && touches(op, isSplit)) {
        if (const Tensor other = rule.divide(b_, placed)) replace(op, other);
      }
    }
  }

 private:
  void divide(StateOp state) {
    const TensorType type = state.getType();
    const Placement p = type.getPlacement();
    if (p.over != MeshAxis::Tensor || p.folded)
      pass_.fail(state, "a state can only be split along the tensor axis, and not folded");
    const Size inner = p.run * product(type.getShape().drop_front(p.axis + 1));
    state.setDivision(Shape(state.wholeType().getShape()), p.rows.offset(), inner.offset());
  }

  void localize(Value value) {
    const TensorType type = placed_[value] = typeOf(value);
    value.setType(type.with(type.getPlacement().localShape(type.getShape())));
  }

  Tensor lower(ReshardOp op) {
    const Tensor x = b_(op.getOperand());
    const TensorType from = placed_.at(x.value());
    const TensorType to = placed_.at(op);
    if (from.getPlacement().isPartial()) return reduceOver(x, over_, from.getPlacement().reduction);
    if (from.getPlacement().isSplit())
      return gatherShares(x, from, repeated_.contains(op) ? std::optional(1) : std::nullopt);

    // A tensor that is made whole only to be split need never be whole.
    auto before = x.value().getDefiningOp<ReshardOp>();
    if (!before || !before->hasOneUse() || before->getBlock() != op->getBlock())
      return keepShare(x, to);
    const TensorType first = placed_.at(before.getOperand());
    const Placement p = first.getPlacement();
    const Placement q = to.getPlacement();
    if (p.isSplit() && (p.axis == q.axis || p.folded || q.folded)) return keepShare(x, to);
    b_.moveBefore(before);
    return p.isPartial() ? reduceToShare(b_(before.getOperand()), to, p.reduction)
                         : swapShares(b_(before.getOperand()), first, to);
  }

  Pass& pass_;
  Builder& b_;
  const MeshAxis over_;
  const llvm::DenseSet<Operation*> repeated_;
  llvm::DenseMap<Value, TensorType> placed_;
};

}  // namespace

void partitionAlong(Pass& pass, MeshAxis over) {
  noteRepeatedWork(pass, over);
  Partitioner(pass, over).run();
  simplify(pass);
}

}  // namespace lockstep
