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
// What a loop or a branch reads from outside lives until its end. A loop's carries are treated like
// states, which its ls.yield updates. Whatever else a body yields is computed straight into its
// op's result, so it takes over no other buffer.

#include "ops/collectives.h"
#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "passes/analysis/failure.h"
#include "passes/analysis/known_sizes.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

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
      if (llvm::isa<View, InputOp, StateOp, YieldOp>(op)) continue;
      if (committed) fillState(op);
      if (auto inPlace = llvm::dyn_cast<InPlace>(op)) reuse(inPlace, committed);
      freeAfter(op);
    }
  }

 private:
  void commit() {
    const KnownSizes known(pass_.program);
    b_.setInsertionPointToStart(&pass_.body());
    for (Operation& op : pass_.body()) {
      if (updateFilledBy(&op)) continue;
      auto require = llvm::dyn_cast<RequireOp>(op);
      if (mayFail(&op) || (require && known.dependsOnData(require.getCondition()))) {
        b_.setInsertionPointAfter(&op);
      }
    }
    const bool guarded = pass_.recipe.guardsUpdates() && !pass_.program.getUnguarded();
    b_.make<CommitOp>({}, {{"guarded", b_.flag(guarded)}}, {});
    for (UpdateOp op : llvm::to_vector(pass_.body().getOps<UpdateOp>())) {
      op->moveBefore(&pass_.body(), pass_.body().end());
    }
  }

  void findLastUses() {
    for (Operation* op : pass_.ops()) {
      if (llvm::isa<View>(op)) continue;
      for (Value result : op->getResults()) lastUse_[result] = op;
      if (llvm::isa<InputOp, StateOp>(op)) kept_.insert(op->getResult(0));
      // A stage of a pipeline copies its outputs into buffers that all the stages have.
      if (llvm::isa<OutputOp>(op) && !pass_.program.getPipelineStage())
        kept_.insert(baseOf(op->getOperand(0)));
      auto update = llvm::dyn_cast<UpdateOp>(op);
      if (update) stateFor_.try_emplace(baseOf(update.getValue()), update.getState());
      if (llvm::isa<YieldOp>(op)) {
        kept_.insert_range(op->getBlock()->getArguments());
        for (auto [i, value] : llvm::enumerate(op->getOperands())) {
          if (i < carriesOf(op->getParentOp())) {
            stateFor_.try_emplace(baseOf(value), op->getBlock()->getArgument(i));
          } else if (baseOf(value).getParentBlock() == op->getBlock()) {
            placed_.insert(baseOf(value));
          }
        }
      }
      for (Value operand : op->getOperands().drop_front(update ? 1 : 0)) {
        Value buffer = baseOf(operand);
        Operation* user = buffer.getParentBlock()->findAncestorOpInBlock(*op);
        lastUse_[buffer] = user;
        if (user != op) heldBy_[user].insert(buffer);
      }
    }
    if (pass_.recipe.describeTarget().asynchronous) letCollectivesRun();
  }

  // To free what a collective reads is to wait for it. So that waits for the next one.
  void letCollectivesRun() {
    Operation* previous = nullptr;
    for (Operation& op : pass_.body()) {
      if (!op.hasTrait<Communicates>() || op.hasTrait<UpdatesOperands>()) continue;
      const Value buffer = previous ? baseOf(previous->getOperand(0)) : Value();
      if (previous && lastUse_.lookup(buffer) == previous) {
        lastUse_[buffer] = &op;
        heldBy_[&op].insert(buffer);
      }
      previous = &op;
    }
  }

  void fillState(Operation* op) {
    UpdateOp update = updateFilledBy(op);
    if (!update || !isDense(update.getValue()) || kept_.contains(op->getResult(0))) return;
    // It is gone if a kernel has taken the state over, and later if one has yet to read it.
    Operation* reader = lastUse_.lookup(update.getState());
    if (!reader || !reader->isBeforeInBlock(op)) return;
    llvm::cast<AllGatherOp>(op).setFills(update.getState().getDefiningOp<StateOp>().firstName());
    kept_.insert(op->getResult(0));
  }

  void reuse(InPlace op, bool committed) {
    const ResultOperandPairs pairs = op.mayShare();
    if (pairs.empty()) return;
    Axes reuses(op->getNumResults(), -1);
    // A bucket of collectives may have thousands of operands.
    llvm::SmallDenseMap<Value, int> aliases;
    for (const Value operand : op->getOperands()) ++aliases[baseOf(operand)];
    for (const Value buffer : heldBy_.lookup(op)) ++aliases[buffer];
    // First into states, which saves a copy, and then into temporaries.
    for (const bool intoStates : {true, false}) {
      for (auto [result, operand] : pairs) {
        const Value buffer = baseOf(op->getOperand(operand));
        const Value made = op->getResult(result);
        const bool allowed = intoStates ? (committed || llvm::isa<mlir::BlockArgument>(buffer)) &&
                                              stateFor_.lookup(made) == buffer
                                        : !kept_.contains(buffer);
        if (!allowed || placed_.contains(made) || reuses[result] >= 0 ||
            lastUse_.lookup(buffer) != op || aliases.lookup(buffer) > 1)
          continue;
        reuses[result] = operand;
        lastUse_.erase(buffer);
        if (intoStates) kept_.insert(made);
      }
    }
    op.reuseOperands(reuses);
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
    llvm::for_each(heldBy_.lookup(op), release);
  }

  Pass& pass_;
  Builder& b_;
  llvm::DenseMap<Value, Operation*> lastUse_;  // of buffers that are not yet given up
  llvm::DenseSet<Value> kept_;                 // buffers that outlive the step or the round
  llvm::DenseMap<Value, Value> stateFor_;
  llvm::DenseSet<Value> placed_;  // in the result of the op around them
  // Buffers that must last through an op although they are not its operands.
  llvm::DenseMap<Operation*, llvm::SmallSetVector<Value, 2>> heldBy_;
};

}  // namespace

void planBuffers(Pass& pass) { BufferPlanner(pass).run(); }

}  // namespace lockstep
