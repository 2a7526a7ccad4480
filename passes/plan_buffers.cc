// Decides the life of every buffer.
//
// A result takes over the buffer of an operand that dies at its op, where the op allows; `reuses`
// then names that operand, and is -1 for a result with a new buffer. Every other buffer gets an
// ls.free after its last use. A state's new value is computed straight into the state when that is
// safe; otherwise its ls.update, at the end, is a copy.
//
// ls.commit goes after the last check on the data and the last collective, in which another rank
// may fail. No state changes before it, so a step that fails has changed nothing. Only the gathers
// of updated shards come later, and fill their states directly.
//
// What an ls.repeat reads from outside lives until its end. Its accumulators are treated like
// states.

#include "ops/assignment.h"
#include "ops/collectives.h"
#include "ops/core/addressing.h"
#include "ops/fusion.h"
#include "ops/repetition.h"
#include "passes/known_sizes.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// Pairs of a result and an operand that may share a buffer, best first.
llvm::SmallVector<std::pair<int64_t, int64_t>> mayShare(Operation* op) {
  llvm::SmallVector<std::pair<int64_t, int64_t>> pairs;
  if (auto launch = llvm::dyn_cast<LaunchOp>(op)) {
    const llvm::ArrayRef<int64_t> flat = launch.getOverwrites();
    for (size_t i = 0; i < flat.size(); i += 2) pairs.emplace_back(flat[i], flat[i + 1]);
  } else if (op->hasTrait<UpdatesOperands>()) {
    for (int64_t i = 0; i < op->getNumResults(); ++i) pairs.emplace_back(i, i);
  }
  return pairs;
}

// The update that is all that a gather of shards is for, if there is one.
UpdateOp updateFilledBy(Operation* op) {
  auto gather = llvm::dyn_cast<AllGatherOp>(op);
  if (!gather || !gather.getEven()) return {};
  while (op->hasOneUse() && llvm::isa<View>(*op->user_begin())) op = *op->user_begin();
  return op->hasOneUse() ? llvm::dyn_cast<UpdateOp>(*op->user_begin()) : nullptr;
}

class BufferPlanner {
 public:
  explicit BufferPlanner(Pass& pass) : pass_(pass), b_(pass.b) {}

  void run() {
    commit();
    findLastUses();
    bool committed = false;
    for (Operation* op : pass_.ops()) {
      committed |= llvm::isa<CommitOp>(op);
      if (llvm::isa<View, InputOp, StateOp>(op)) continue;
      if (committed) fillState(op);
      reuse(op, committed);
      freeAfter(op);
    }
  }

 private:
  void commit() {
    const KnownSizes known(pass_.program);
    b_.setInsertionPointToStart(&pass_.body());
    for (Operation& op : pass_.body()) {
      if (updateFilledBy(&op)) continue;
      auto launch = llvm::dyn_cast<LaunchOp>(op);
      auto require = llvm::dyn_cast<RequireOp>(op);
      if ((launch && launch.getChecks()) ||
          llvm::isa<AssignOp, AllReduceOp, AllGatherOp, ReduceScatterOp, EndRepeatOp>(op) ||
          !definedSymbol(&op).empty() || (require && known.dependsOnData(require.getCondition()))) {
        b_.setInsertionPointAfter(&op);
      }
    }
    b_.make<CommitOp>({}, {{"guarded", b_.flag(pass_.recipe.guardsUpdates())}}, {});
    for (UpdateOp op : llvm::to_vector(pass_.body().getOps<UpdateOp>())) {
      op->moveBefore(&pass_.body(), pass_.body().end());
    }
  }

  void findLastUses() {
    Operation* repeat = nullptr;
    for (Operation& op : pass_.body()) {
      if (llvm::isa<View>(op)) continue;
      if (llvm::isa<RepeatOp, EndRepeatOp>(op)) repeat = llvm::isa<RepeatOp>(op) ? &op : nullptr;
      for (Value result : op.getResults()) lastUse_[result] = &op;
      if (llvm::isa<InputOp, StateOp>(op)) kept_.insert(op.getResult(0));
      if (llvm::isa<OutputOp>(op)) kept_.insert(baseOf(op.getOperand(0)));
      const bool stores = llvm::isa<UpdateOp, CarryOp>(op);
      if (stores) stateFor_.try_emplace(baseOf(op.getOperand(1)), op.getOperand(0));
      if (llvm::isa<CarryOp>(op)) accumulators_.insert(op.getOperand(0));
      for (Value operand : op.getOperands().drop_front(stores ? 1 : 0)) {
        const Value buffer = baseOf(operand);
        lastUse_[buffer] = &op;
        if (repeat && buffer.getDefiningOp()->isBeforeInBlock(repeat)) carried_.insert(buffer);
      }
      if (llvm::isa<EndRepeatOp>(op)) extendTo(&op, carried_.takeVector());
    }
    // The result of its ls.carry is what gets freed.
    kept_.insert_range(accumulators_);
    if (pass_.recipe.isCuda()) letCollectivesRun();
  }

  void extendTo(Operation* op, llvm::ArrayRef<Value> buffers) {
    for (const Value buffer : buffers) {
      if (accumulators_.contains(buffer)) continue;
      lastUse_[buffer] = op;
      heldUntil_[op].push_back(buffer);
    }
  }

  // To free what a GPU's collective reads is to wait for it. So that waits for the next one.
  void letCollectivesRun() {
    Operation* previous = nullptr;
    for (Operation& op : pass_.body()) {
      if (!llvm::isa<AllGatherOp, ReduceScatterOp>(op)) continue;
      if (previous && lastUse_.lookup(baseOf(previous->getOperand(0))) == previous)
        extendTo(&op, baseOf(previous->getOperand(0)));
      previous = &op;
    }
  }

  void fillState(Operation* op) {
    UpdateOp update = updateFilledBy(op);
    if (!update || !isDense(update.getValue()) || kept_.contains(op->getResult(0))) return;
    // It is gone if a kernel has taken the state over, and later if one has yet to read it.
    Operation* reader = lastUse_.lookup(update.getState());
    if (!reader || !reader->isBeforeInBlock(op)) return;
    op->setAttr("fills", b_.getStringAttr(update.getState().getDefiningOp<StateOp>().firstName()));
    kept_.insert(op->getResult(0));
  }

  void reuse(Operation* op, bool committed) {
    const auto pairs = mayShare(op);
    if (pairs.empty()) return;
    Axes reuses(op->getNumResults(), -1);
    // First into states, which saves a copy, and then into temporaries.
    for (const bool intoStates : {true, false}) {
      for (auto [result, operand] : pairs) {
        const Value buffer = baseOf(op->getOperand(operand));
        const Value made = op->getResult(result);
        const bool allowed = intoStates ? (committed || accumulators_.contains(buffer)) &&
                                              stateFor_.lookup(made) == buffer
                                        : !kept_.contains(buffer);
        const auto aliases =
            llvm::count_if(op->getOperands(), [&](Value x) { return baseOf(x) == buffer; });
        if (!allowed || reuses[result] >= 0 || lastUse_.lookup(buffer) != op || aliases > 1)
          continue;
        reuses[result] = operand;
        lastUse_.erase(buffer);
        if (intoStates) kept_.insert(made);
      }
    }
    op->setAttr("reuses", b_.getDenseI64ArrayAttr(reuses));
  }

  void freeAfter(Operation* op) {
    b_.moveAfter(op);
    auto release = [&](Value buffer) {
      if (lastUse_.lookup(buffer) != op || kept_.contains(buffer)) return;
      lastUse_.erase(buffer);
      b_.make<FreeOp>(buffer, {}, {});
    };
    for (Value operand : op->getOperands()) release(baseOf(operand));
    llvm::for_each(op->getResults(), release);
    llvm::for_each(heldUntil_.lookup(op), release);
  }

  Pass& pass_;
  Builder& b_;
  llvm::DenseMap<Value, Operation*> lastUse_;  // of buffers that are not yet given up
  llvm::DenseSet<Value> kept_;                 // buffers that outlive the step
  llvm::DenseMap<Value, Value> stateFor_;
  llvm::DenseSet<Value> accumulators_;
  llvm::SetVector<Value> carried_;  // what the repeat in progress reads from outside
  llvm::DenseMap<Operation*, llvm::SmallVector<Value>> heldUntil_;
};

}  // namespace

void planBuffers(Pass& pass) { BufferPlanner(pass).run(); }

}  // namespace lockstep
