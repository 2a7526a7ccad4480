// Reverse-mode differentiation: one walk backwards, asking each op for its operands' gradients. The
// backward pass is appended to the program, each op at its forward op's location, and ends in an
// ls.gradient for every trainable parameter that the loss reaches.

#include "llvm/ADT/StringExtras.h"
#include "mlir/IR/IRMapping.h"
#include "ops/core/addressing.h"
#include "ops/custom_gradient.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Value;

// The floats that depend on a trainable parameter.
llvm::DenseSet<Value> findActive(mlir::Block& body) {
  llvm::DenseSet<Value> active;
  for (mlir::Operation& op : body) {
    auto state = llvm::dyn_cast<StateOp>(op);
    const bool varies =
        state ? state.getTrainable() : llvm::any_of(op.getOperands(), [&](Value operand) {
          return active.contains(operand);
        });
    for (const Value result : op.getResults()) {
      if (varies && isFloat(typeOf(result).getElement())) active.insert(result);
    }
  }
  return active;
}

using Gradients = llvm::DenseMap<Value, Tensor>;

void accumulate(Gradients& gradients, Value value, const Tensor& part) {
  Tensor& total = gradients[value];
  total = total ? total + part : part;
}

// Repeats here the ops of the user's backward, on the gradients that have come in.
void followCustom(Builder& b, CustomGradientOp op, Gradients& gradients) {
  if (llvm::none_of(op.getOutputs(), [&](Value x) { return gradients.contains(x); })) return;
  b.setLocation(op.getLoc());
  mlir::IRMapping moved;
  mlir::Operation* first = op;
  for (auto [result, incoming] : llvm::zip(op.getOutputs(), op.incoming())) {
    const Tensor g = gradients.lookup(result);
    auto placeholder = baseOf(incoming).getDefiningOp<IncomingGradientOp>();
    expect(placeholder != nullptr,
           "a custom gradient needs an ls.incoming_gradient for each result");
    moved.map(placeholder.getResult(), (g ? g : fullLike(b(result), 0)).value());
    if (placeholder->isBeforeInBlock(first)) first = placeholder;
  }
  for (mlir::Operation* next = first; next != op; next = next->getNextNode()) {
    if (llvm::isa<KeepOp>(next) ||
        (mlir::isMemoryEffectFree(next) && !llvm::isa<IncomingGradientOp>(next)))
      b.clone(*next, moved);
  }
  for (auto [input, gradient] : llvm::zip(op.inputs(), op.gradients()))
    accumulate(gradients, input, b(moved.lookupOrDefault(gradient)));
}

// The checks that a custom backward makes on its gradient have moved with its other ops.
void dropChecksOnPlaceholders(Pass& pass) {
  llvm::DenseSet<Value> unknown;
  for (mlir::Operation* op : pass.ops()) {
    if (!llvm::isa<IncomingGradientOp>(op) &&
        llvm::none_of(op->getOperands(), [&](Value x) { return unknown.contains(x); })) {
      continue;
    }
    unknown.insert_range(op->getResults());
    if (llvm::isa<KeepOp>(op)) op->erase();
  }
}

void dropCustomGradients(Pass& pass) {
  for (CustomGradientOp op : pass.body().getOps<CustomGradientOp>())
    op->replaceAllUsesWith(op.values());
  dropChecksOnPlaceholders(pass);
  removeDeadOps(pass.body());
  for (IncomingGradientOp op : pass.body().getOps<IncomingGradientOp>()) {
    pass.fail(
        op, "this custom backward does more with its gradient than return others",
        "it may not store the gradient in a buffer, or take a size or a Python number from it");
  }
}

}  // namespace

void differentiate(Pass& pass) {
  if (!pass.recipe.trains()) return dropCustomGradients(pass);
  Builder& b = pass.b;
  auto outputs = pass.body().getOps<OutputOp>();
  expect(!outputs.empty(), "the program has no loss");
  const Value loss = (*outputs.begin()).getValue();
  const llvm::DenseSet<Value> active = findActive(pass.body());
  const std::vector<mlir::Operation*> forward = pass.ops();

  b.setInsertionPointToEnd(&pass.body());
  b.setLocation(loss.getLoc());
  const Tensor scale = pass.recipe.scalesLoss()
                           ? cast(lossScale(b, pass.recipe.lossScale), b(loss).element())
                           : fullLike(b(loss), 1);
  Gradients gradients = {{loss, scale}};
  for (mlir::Operation* op : llvm::reverse(forward)) {
    if (auto custom = llvm::dyn_cast<CustomGradientOp>(op)) {
      followCustom(b, custom, gradients);
      continue;
    }
    const Tensor g = op->getNumResults() > 0 ? gradients.lookup(op->getResult(0)) : Tensor();
    if (!g) continue;
    b.setLocation(op->getLoc());
    for (mlir::OpOperand& operand : op->getOpOperands()) {
      if (!active.contains(operand.get())) continue;
      auto rule = llvm::dyn_cast<Differentiable>(op);
      if (!rule) pass.fail(op, op->getName().getStringRef() + " has no gradient");
      const Tensor part = rule.gradient(b, operand.getOperandNumber(), g);
      if (part) accumulate(gradients, operand.get(), part);
    }
  }

  llvm::SmallVector<llvm::StringRef> unreached;
  for (StateOp state : llvm::to_vector(pass.body().getOps<StateOp>())) {
    if (!state.getTrainable()) continue;
    const Tensor g = gradients.lookup(state);
    if (!g) {
      unreached.push_back(state.firstName());
      continue;
    }
    b.setLocation(g.value().getLoc());
    b.make<GradientOp>({state, g.value()}, {}, {});
  }
  if (pass.body().getOps<GradientOp>().empty()) {
    pass.fail(loss.getDefiningOp(), "the loss depends on no trainable parameter",
              "to run the model without training it, compile with --eval");
  }
  if (!unreached.empty()) {
    mlir::emitWarning(pass.program.getLoc(),
                      "no gradient reaches these parameters, so they will "
                      "not change: " +
                          llvm::join(unreached, ", "))
            .attachNote()
        << "unless they are unused, look for a custom autograd.Function or a reentrant checkpoint: "
           "torch.export loses their backward pass, and lockstep.export keeps it";
  }
  dropCustomGradients(pass);
}

}  // namespace lockstep
