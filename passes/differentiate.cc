// Reverse-mode differentiation: one walk backwards, asking each op for its operands' gradients. The
// backward pass is appended to the program, each op at its forward op's location, and ends in an
// ls.gradient for every trainable parameter that the loss reaches.

#include "llvm/ADT/StringExtras.h"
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
    if (varies && op.getNumResults() > 0 && isFloat(typeOf(op.getResult(0)).getElement())) {
      active.insert(op.getResult(0));
    }
  }
  return active;
}

}  // namespace

void differentiate(Pass& pass) {
  if (pass.recipe.eval) return;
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
  llvm::DenseMap<Value, Tensor> gradients = {{loss, scale}};
  for (mlir::Operation* op : llvm::reverse(forward)) {
    const Tensor g = op->getNumResults() > 0 ? gradients.lookup(op->getResult(0)) : Tensor();
    if (!g) continue;
    b.setLocation(op->getLoc());
    for (mlir::OpOperand& operand : op->getOpOperands()) {
      if (!active.contains(operand.get())) continue;
      auto rule = llvm::dyn_cast<Differentiable>(op);
      if (!rule) pass.fail(op, op->getName().getStringRef() + " has no gradient");
      const Tensor part = rule.gradient(b, operand.getOperandNumber(), g);
      if (!part) continue;
      Tensor& total = gradients[operand.get()];
      total = total ? total + part : part;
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
           "torch.export loses their backward pass";
  }
  removeDeadOps(pass.body());
}

}  // namespace lockstep
