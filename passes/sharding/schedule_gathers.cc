// Gathers each sharded weight shortly before it is used, and again for a use that comes much later,
// so that only a window of the model is ever whole. A gather starts one library call ahead of its
// use, which hides it on a GPU.
//
// The ranks may differ in how often they run a loop, so what it uses is gathered before it.

#include "ops/collectives.h"
#include "ops/core/addressing.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// A weight is let go if this share of all the weights is gathered between two of its uses.
constexpr int64_t kWindowsInModel = 8;

// Such ops are repeated on each gather, or else a half-precision copy of every weight would stay.
bool onlyReforms(Operation* op) { return llvm::isa<View>(op) || op->hasTrait<Conversion>(); }

Value sourceOf(Value value) {
  while (onlyReforms(producerOf(value))) value = producerOf(value)->getOperand(0);
  return value;
}

Value reformedLike(Builder& b, Value value, Value source) {
  Operation* op = producerOf(value);
  if (!onlyReforms(op)) return source;
  const Value operand = reformedLike(b, op->getOperand(0), source);
  Operation* repeated = b.clone(*op);
  repeated->setOperand(0, operand);
  return repeated->getResult(0);
}

class GatherScheduler {
 public:
  explicit GatherScheduler(Pass& pass) : pass_(pass), b_(pass.b) {
    for (AllGatherOp op : pass.body().getOps<AllGatherOp>()) {
      if (!op.getEven() || !baseOf(op.getOperand()).getDefiningOp<StateOp>()) continue;
      weights_[op] = {};
      window_ += op.getType().bytes().typical() / kWindowsInModel;
    }
  }

  void run() {
    for (Operation* op : pass_.ops()) {
      if (onlyReforms(op)) continue;
      Operation* anchor = pass_.body().findAncestorOpInBlock(*op);
      for (mlir::OpOperand& operand : op->getOpOperands()) {
        if (!weights_.contains(sourceOf(operand.get()))) continue;
        const Value copy = nearby(sourceOf(operand.get()), op, anchor);
        b_.moveBefore(op);
        operand.set(reformedLike(b_, operand.get(), copy));
      }
      if (llvm::isa<LibraryCall>(op)) ahead_ = anchor;
    }
    simplify(pass_);
  }

 private:
  struct Gathered {
    Value copy;
    Operation* anchor = nullptr;  // of its last use
    int64_t clock = 0;            // then
  };

  // A gather of the same weight that is near `user`.
  Value nearby(Value value, Operation* user, Operation* anchor) {
    Gathered& last = weights_[value];
    if (!last.copy || (last.anchor != anchor && clock_ - last.clock > window_)) {
      Operation* gather = value.getDefiningOp();
      b_.setInsertionPoint(ahead_ && gather->isBeforeInBlock(ahead_) ? ahead_ : anchor);
      auto copy = llvm::cast<AllGatherOp>(b_.clone(*gather));
      copy.setCopyAttr(b_.getI64IntegerAttr(copies_++));
      copy->setLoc(user->getLoc());
      last.copy = copy;
      clock_ += copy.getType().bytes().typical();
    }
    last = {last.copy, anchor, clock_};
    return last.copy;
  }

  Pass& pass_;
  Builder& b_;
  llvm::DenseMap<Value, Gathered> weights_;
  int64_t window_ = 0;
  int64_t clock_ = 0;  // the bytes gathered so far
  int64_t copies_ = 0;
  Operation* ahead_ = nullptr;
};

}  // namespace

void scheduleGathers(Pass& pass) {
  if (pass.recipe.zero == 3) GatherScheduler(pass).run();
}

}  // namespace lockstep
