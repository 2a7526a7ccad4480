#include "ops/custom_gradient.h"

#define GET_OP_CLASSES
#include "ops/custom_gradient.cc.inc"

namespace lockstep {

void addCustomGradientOps(GraphDialect& dialect) {
  dialect.addOperations<IncomingGradientOp, CustomGradientOp>();
}

void IncomingGradientOp::inferShapes(ShapeInference& s) { s.result(s.operand()); }

void CustomGradientOp::inferShapes(ShapeInference& s) {
  const unsigned results = getNumResults();
  expect(results > 0 && getNumOperands() % 2 == 0 && getNumOperands() >= 2 * results,
         "a custom gradient needs two operands for each result and each input");
  auto match = [&](unsigned tensor, unsigned gradient) {
    s.expectSameElements(tensor, gradient);
    s.same(s.operand(tensor).getShape(), s.operand(gradient).getShape(),
           [] { return "a gradient must have its tensor's shape"; });
  };
  for (unsigned i = 0; i < inputCount(); ++i)
    match(2 * results + i, 2 * results + inputCount() + i);
  for (unsigned i = 0; i < results; ++i) {
    match(i, results + i);
    s.result(s.operand(i));
  }
}

Tensor incomingGradient(const Tensor& like) {
  return like.builder().apply<IncomingGradientOp>({like});
}

llvm::SmallVector<Tensor> customGradient(llvm::ArrayRef<Tensor> values,
                                         llvm::ArrayRef<Tensor> incoming,
                                         llvm::ArrayRef<Tensor> inputs,
                                         llvm::ArrayRef<Tensor> gradients) {
  expect(!values.empty() && values.size() == incoming.size() && inputs.size() == gradients.size(),
         "each tensor needs one gradient");
  Builder& b = values.front().builder();
  llvm::SmallVector<mlir::Value> parts;
  for (const auto list : {values, incoming, inputs, gradients}) {
    for (const Tensor& x : list) parts.push_back(x.value());
  }
  auto op = b.make<CustomGradientOp>(parts, {},
                                     mlir::ValueRange(parts).take_front(values.size()).getTypes());
  return llvm::map_to_vector(op.getOutputs(), [&](mlir::Value x) { return b(x); });
}

}  // namespace lockstep
