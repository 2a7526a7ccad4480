#include "passes/autodiff/reverse_mode.h"

#include "ops/core/blocks.h"
#include "ops/core/interfaces.h"
#include "ops/pointwise.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// The floats that depend on an input.
llvm::DenseSet<Value> findActive(mlir::Block& block, mlir::ValueRange inputs) {
  llvm::DenseSet<Value> active(inputs.begin(), inputs.end());
  for (Operation& op : block) {
    if (llvm::none_of(inputsOf(&op), [&](Value x) { return active.contains(x); })) continue;
    for (const Value result : op.getResults()) {
      if (isFloat(typeOf(result).getElement())) active.insert(result);
    }
  }
  return active;
}

class Differentiator {
 public:
  Differentiator(Builder& b, llvm::DenseSet<Value> active) : b_(b), active_(std::move(active)) {}

  Tensor gradientOf(Value value) const { return gradients_.lookup(value); }

  void accumulate(Value value, const Tensor& part) {
    if (!part) return;
    Tensor& total = gradients_[value];
    total = total ? total + part : part;
  }

  void pullThrough(Operation* op) {
    const auto g = llvm::map_to_vector(op->getResults(), [&](Value x) { return gradientOf(x); });
    auto isActive = [&](Value x) { return active_.contains(x); };
    if (llvm::none_of(g, [](const Tensor& x) { return bool(x); }) ||
        llvm::none_of(inputsOf(op), isActive))
      return;
    b_.setLocation(op->getLoc());
    const auto wanted = llvm::map_to_vector(op->getOperands(), isActive);
    auto single = llvm::dyn_cast<Differentiable>(op);
    auto joint = llvm::dyn_cast<JointlyDifferentiable>(op);
    expect(single || joint, op->getName().getStringRef() + " has no gradient");
    const auto parts = joint ? joint.gradients(b_, g, wanted) : llvm::SmallVector<Tensor>();
    for (auto [number, operand] : llvm::enumerate(op->getOperands())) {
      if (wanted[number])
        accumulate(operand, joint ? parts[number] : single.gradient(b_, number, g[0]));
    }
  }

 private:
  Builder& b_;
  const llvm::DenseSet<Value> active_;
  llvm::DenseMap<Value, Tensor> gradients_;
};

}  // namespace

Pullback pullbackOf(Builder& b, mlir::Block& forward, mlir::ValueRange outputs,
                    mlir::ValueRange inputs) {
  Pullback pullback{std::make_unique<mlir::Block>()};
  const mlir::OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToEnd(pullback.block.get());
  Differentiator differentiator(b, findActive(forward, inputs));
  for (const Value output : outputs) {
    b.setLocation(output.getLoc());
    differentiator.accumulate(output,
                              b(pullback.block->addArgument(output.getType(), output.getLoc())));
  }
  for (Operation& op : llvm::reverse(forward)) differentiator.pullThrough(&op);
  for (const Value input : inputs)
    pullback.gradients.push_back(differentiator.gradientOf(input).value());
  return pullback;
}

llvm::SmallVector<Tensor> Pullback::inlineAt(Builder& b, mlir::ValueRange seeds) && {
  for (auto [argument, seed] : llvm::zip_equal(block->getArguments(), seeds)) {
    argument.replaceAllUsesWith(seed);
    std::ranges::replace(gradients, Value(argument), seed);
  }
  b.getInsertionBlock()->getOperations().splice(b.getInsertionPoint(), block->getOperations());
  return llvm::map_to_vector(gradients, [&](Value x) { return b(x); });
}

}  // namespace lockstep
