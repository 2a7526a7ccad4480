// The inexact kind of micro-batch: the forward and the backward pass run on each micro-batch as if
// it were the whole batch. Gradients, metrics and buffers are the means of what the micro-batches
// give, weighted by their rows. So rows never meet across micro-batches, whatever the model does.

#include "llvm/ADT/StringSet.h"
#include "mlir/IR/IRMapping.h"
#include "ops/collectives.h"
#include "ops/core/addressing.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/repetition.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

class Separator {
 public:
  Separator(Pass& pass, const Size& batch) : pass_(pass), b_(pass.b), batch_(batch) {}

  void run() {
    const std::vector<Operation*> ops = pass_.ops();
    b_.setInsertionPointToEnd(&pass_.body());
    b_.setLocation(pass_.program.getLoc());
    Repetition loop(b_, "micro", localRows(batch_), pass_.recipe.microBatch);
    symbols_.insert(batch_.asSymbol());
    llvm::SmallVector<Operation*> roots;
    for (Operation* op : ops) {
      b_.setLocation(op->getLoc());
      if (auto input = llvm::dyn_cast<InputOp>(op)) {
        enter(input, loop);
      } else if (llvm::isa<GradientOp, UpdateOp, OutputOp>(op)) {
        roots.push_back(op);
        if (inside_.contains(op->getOperands().back())) average(op, loop);
      } else if (dependsOnRows(op)) {
        repeat(op, loop);
      }
    }
    loop.end();
    for (Operation* root : roots) {
      root->moveBefore(&pass_.body(), pass_.body().end());
      mlir::OpOperand& operand = root->getOpOperands().back();
      if (!averaged_.contains(root)) continue;
      b_.moveBefore(root);
      const Tensor total = cast(b_(operand.get()), averaged_.at(root));
      operand.set(regardAs(total, total.type().with(Placement::partial(Reduction::Sum))).value());
    }
    for (Operation* op : obsolete_) op->erase();
    removeDeadOps(pass_.body());
  }

 private:
  void enter(InputOp input, Repetition& loop) {
    const std::optional<int64_t> axis = input.getBatchAxis();
    if (!axis) {
      if (input.getType().elements().contains(batch_.asSymbol())) {
        pass_.fail(input, "input '" + input.getName() +
                              "' has no batch axis, yet its shape depends on the batch's rows, so "
                              "it cannot be cut into micro-batches");
      }
      return;
    }
    const TensorType split = input.getType().with(Placement::split(*axis, batch_));
    const Tensor own = regardAs(b_(input), split.with(withRows(split, localRows(batch_))));
    inside_.map(input.getResult(),
                takeRows(own, split, localRows(batch_), loop.offset(), loop.count()).value());
  }

  static bool isRandomKey(Operation* op) {
    auto state = op->getName().stripDialect() == "random_bits"
                     ? baseOf(op->getOperand(1)).getDefiningOp<StateOp>()
                     : nullptr;
    return state && state.getKind() == "step";
  }

  bool mentions(Operation* op, llvm::function_ref<bool(llvm::StringRef)> test) const {
    bool found = false;
    forEachSize(op, [&](const Size& size) { found |= llvm::any_of(size.symbols(), test); });
    return found;
  }

  bool dependsOnRows(Operation* op) const {
    return isRandomKey(op) ||
           llvm::any_of(op->getOperands(), [&](Value x) { return inside_.contains(x); }) ||
           mentions(op, [&](llvm::StringRef name) { return symbols_.contains(name); });
  }

  void repeat(Operation* op, Repetition& loop) {
    Operation* made = b_.clone(*op, inside_);
    rewriteSizes(
        made, [&](const Size& size) { return size.substitute(batch_.asSymbol(), loop.count()); });
    if (const llvm::StringRef symbol = definedSymbol(op); !symbol.empty()) symbols_.insert(symbol);
    if (op->getNumResults() == 0) obsolete_.push_back(op);
    if (!isRandomKey(op)) return;
    // Each micro-batch draws numbers of its own.
    const mlir::OpBuilder::InsertionGuard guard(b_);
    b_.setInsertionPoint(made);
    const Tensor step = b_(made->getOperand(1));
    made->setOperand(
        1, (step + shiftLeft(sizeLike(step, firstRow(batch_) + loop.offset()), 32)).value());
  }

  void average(Operation* root, Repetition& loop) {
    mlir::OpOperand& operand = root->getOpOperands().back();
    Tensor x = b_(inside_.lookup(operand.get()));
    if (!isFloat(x.element()) && !llvm::isa<OutputOp>(root)) {
      pass_.fail(operand.get().getDefiningOp(),
                 "this buffer holds integers that depend on the rows, so it has no mean over "
                 "micro-batches",
                 "compile without --inexact-micro-batch");
    }
    if (!isFloat(x.element())) x = cast(x, b_.getF64Type());
    averaged_[root] = x.element();
    const mlir::OpBuilder::InsertionGuard guard(b_);
    // As soon as it is there, so that it can be freed.
    Operation* source = x.value().getDefiningOp();
    b_.setInsertionPointAfter(source);
    operand.set(
        loop.accumulate(x * (sizeLike(x, loop.count()) / sizeLike(x, batch_)), Reduction::Sum)
            .value());
  }

  Pass& pass_;
  Builder& b_;
  const Size batch_;
  mlir::IRMapping inside_;
  llvm::StringSet<> symbols_;  // that differ from one micro-batch to the next
  llvm::SmallVector<Operation*> obsolete_;
  llvm::DenseMap<Operation*, mlir::Type> averaged_;  // the element type of each root's mean
};

}  // namespace

void separateMicroBatches(Pass& pass) {
  if (!pass.recipe.separatesMicroBatches()) return;
  for (InputOp input : pass.body().getOps<InputOp>()) {
    const std::optional<int64_t> axis = input.getBatchAxis();
    if (!axis) continue;
    const Size batch = input.getType().dim(*axis);
    if (batch.asSymbol().empty()) {
      pass.fail(input, "the batch's size was fixed at export, so a micro-batch cannot stand for it",
                "mark it torch.export.Dim.DYNAMIC in dynamic_shapes");
    }
    return Separator(pass, batch).run();
  }
}

}  // namespace lockstep
