// Mixed precision: products, convolutions and attention take and give half-precision tensors, in
// both directions. Everything else is computed in float32, and reads their results through casts
// that fuse. So weights, reductions, normalisations and collectives keep their precision.
//
// A product that depends on no parameter, such as a table of rotary angles, is left alone. So is
// whatever the model computes with autocast turned off.

#include "ops/attention.h"
#include "ops/core/addressing.h"
#include "ops/core/location.h"
#include "ops/pointwise.h"
#include "passes/half_activations.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

void lower(Builder& b, Operation* op, mlir::Type half) {
  auto attention = llvm::dyn_cast<FusedAttentionOp>(op);
  auto gradient = llvm::dyn_cast<AttentionGradientOp>(op);
  const Value statistics = attention  ? attention.getStatistics()
                           : gradient ? gradient.getStatistics()
                                      : nullptr;
  b.moveBefore(op);
  for (mlir::OpOperand& operand : op->getOpOperands()) {
    if (operand.get() == statistics) continue;
    // The cast goes under the views, so that a tensor and its transpose share one.
    operand.set(viewedLike(b, operand.get(), cast(b(baseOf(operand.get())), half).value()));
  }
  b.moveAfter(op);
  for (Value result : op->getResults()) {
    if (result == statistics) continue;
    result.setType(typeOf(result).with(half));
    const Value wide = cast(b(result), b.getF32Type()).value();
    result.replaceAllUsesExcept(wide, wide.getDefiningOp());
  }
}

}  // namespace

void lowerPrecision(Pass& pass) {
  if (pass.recipe.precision == "f32") return;
  const mlir::Type half =
      pass.recipe.precision == "f16" ? pass.b.getF16Type() : pass.b.getBF16Type();
  const llvm::DenseSet<Value> learned = computedFrom(pass.body(), isParameter);
  for (Operation* op : pass.ops()) {
    if (llvm::isa<FusedAttentionOp, AttentionGradientOp>(op) ||
        (llvm::isa<LibraryCall>(op) && learned.contains(op->getResult(0)) &&
         !keepsFloat32(op->getLoc()))) {
      lower(pass.b, op, half);
    }
  }
  // In f16 such a sum might overflow.
  if (half.isBF16()) roundResidualSums(pass);
  simplify(pass);
}

}  // namespace lockstep
