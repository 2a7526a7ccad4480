#include "passes/half_activations.h"

#include "llvm/ADT/SetVector.h"
#include "ops/core/addressing.h"
#include "ops/core/location.h"
#include "ops/generators.h"
#include "ops/matching.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "passes/storage.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;
// The half-precision tensors that an activation is computed from, an element at a time. They go by
// their locations, which a tensor shares with its recomputed copy.
using Sources = llvm::SmallSetVector<mlir::Location, 2>;

// The type that the op widens to float32 from, if that is a half. Otherwise null.
mlir::Type widenedFrom(Operation* op) {
  if (!isOneOf(op, {"cast"}) || !typeOf(op->getResult(0)).getElement().isF32()) return {};
  const mlir::Type from = typeOf(op->getOperand(0)).getElement();
  return isHalf(from) ? from : nullptr;
}

auto floatOperands(Operation* op) {
  return llvm::make_filter_range(op->getOperands(),
                                 [](Value x) { return isFloat(typeOf(x).getElement()); });
}

// A number, or one for each channel, as batch norm has. Layer norm's statistics and a table of
// positions are neither, so a transformer's residual stream stays float32, as under autocast.
bool isCoefficient(Value value) {
  const Value base = baseOf(value);
  Operation* op = base.getDefiningOp();
  if (op->getNumOperands() == 0 && llvm::isa<Elemental>(op)) return true;
  const Size elements = typeOf(base).elements();
  const llvm::ArrayRef<Size> shape = typeOf(value).getShape();
  return elements == 1 || (elements.isConstant() && elements != typeOf(value).elements() &&
                           typeOf(base).rank() == 1 && llvm::is_contained(shape, elements));
}

// Puts a cast to `half` and one back between `value` and its users. Returns the first.
Value passThrough(Builder& b, Value value, mlir::Type half) {
  b.moveAfter(value.getDefiningOp());
  const Tensor narrow = cast(b(value), half);
  value.replaceAllUsesExcept(cast(narrow, b.getF32Type()).value(), narrow.value().getDefiningOp());
  return narrow.value();
}

bool isReadOnlyByKernels(Value value) {
  return llvm::all_of(value.getUsers(), [](Operation* user) {
    return llvm::isa<View>(user) ? isReadOnlyByKernels(user->getResult(0))
                                 : isFusible(user) && !user->hasTrait<UpdatesOperands>();
  });
}

}  // namespace

void roundResidualSums(Pass& pass) {
  llvm::DenseMap<Value, Sources> activations;
  for (Operation& op : pass.body()) {
    if (widenedFrom(&op)) {
      activations[op.getResult(0)].insert(op.getLoc());
      continue;
    }
    if (keepsFloat32(op.getLoc())) continue;
    // The ops that autocast leaves in their operands' type.
    if (!llvm::isa<View>(op) &&
        !isOneOf(&op, {"add", "sub", "mul", "div", "neg", "relu", "select", "maximum", "minimum",
                       "sigmoid", "tanh", "erf", "pad", "fold", "copy"}))
      continue;
    Sources all;
    size_t apart = 0;
    const bool narrow = llvm::all_of(floatOperands(&op), [&](Value x) {
      const auto known = activations.find(x);
      if (known == activations.end()) return isCoefficient(x);
      all.insert_range(known->second);
      apart += known->second.size();
      return true;
    });
    if (!narrow || all.empty()) continue;
    Value result = op.getResult(0);
    // Parameters' gradients have fixed sizes, and a sum of pads is a concatenation.
    const bool joins = isOneOf(&op, {"add"}) && apart == all.size() &&
                       !typeOf(result).elements().isConstant() &&
                       llvm::all_of(op.getOperands(), [&](Value x) {
                         return activations.contains(x) && !asPadded(pass.b(baseOf(x)));
                       });
    activations[result] = std::move(all);
    if (!joins) continue;
    // Rounding commutes with a ReLU, whose result the next layer then reads as it is.
    if (result.hasOneUse() && isOneOf(*result.user_begin(), {"relu"}))
      result = result.user_begin()->getResult(0);
    passThrough(pass.b, result, pass.b.getBF16Type());
  }
}

void narrowExactTensors(Pass& pass, llvm::DenseSet<Value>& stored) {
  llvm::DenseMap<Value, mlir::Type> exact;
  for (Operation& op : pass.body()) {
    mlir::Type half = widenedFrom(&op);
    if (llvm::isa<View>(op) || isOneOf(&op, {"select", "relu", "neg", "pad", "copy"})) {
      const bool alike = llvm::all_of(floatOperands(&op), [&](Value x) {
        const mlir::Type own = exact.lookup(x);
        if (own) half = own;
        return own || constantValue(pass.b(x)) == 0;
      });
      if (!alike) continue;
    }
    if (!half) continue;
    const Value result = op.getResult(0);
    exact[result] = half;
    if (isOneOf(&op, {"copy"}) || !stored.contains(result) || !isReadOnlyByKernels(result))
      continue;
    stored.erase(result);
    stored.insert(passThrough(pass.b, result, half));
  }
}

}  // namespace lockstep
