#include "passes/sharding_choices.h"

#include "ops/generators.h"
#include "ops/program.h"

namespace lockstep {

using mlir::Operation;
using mlir::Value;

bool isContiguous(Value value) {
  const Placement p = placementOf(value);
  return p.isSplit() && p.rows * p.run == typeOf(value).dim(p.axis);
}

std::optional<Choice> splitAlong(Operation* op, const ShardingRule& rule, int64_t factor,
                                 const Placement& like) {
  bool possible = true;
  auto place = [&](llvm::ArrayRef<int64_t> factors, Value value, const Placement& otherwise) {
    const TensorType type = typeOf(value);
    for (int64_t axis = 0; axis < type.rank(); ++axis) {
      if (factors[axis] == ShardingRule::kPicked) {
        // Only the mask's own count says how many each rank has.
        const llvm::StringRef count = type.dim(axis).asSymbol();
        possible &= !count.empty() &&
                    llvm::any_of(op->getOperand(rule.mask.value_or(0)).getUsers(),
                                 [&](Operation* user) { return definedSymbol(user) == count; });
        return Placement::split(axis, type.dim(axis));
      }
      if (factors[axis] != factor) continue;
      possible &= exactDiv(type.dim(axis), like.rows * like.run).has_value();
      return like.along(axis, like.run);
    }
    return otherwise;
  };
  Choice choice;
  for (auto [factors, operand] : llvm::zip(rule.operands, op->getOperands())) {
    choice.operands.push_back(place(factors, operand, {}));
  }
  if (op->getNumResults() > 0) {
    choice.result = place(rule.result, op->getResult(0),
                          rule.reduction ? Placement::partial(*rule.reduction) : Placement());
  }
  return possible ? std::optional(choice) : std::nullopt;
}

std::optional<Choice> following(Operation* op, const ShardingRule& rule, unsigned operand) {
  const Value value = op->getOperand(operand);
  const Placement placement = placementOf(value);
  if (!placement.isSplit()) return std::nullopt;
  if (rule.regroups) {
    const std::optional<Placement> result =
        placement.reshaped(typeOf(value).getShape(), typeOf(op->getResult(0)).getShape());
    return result ? std::optional(Choice{{placement}, *result}) : std::nullopt;
  }
  if (rule.mask && (operand != rule.mask || !isContiguous(value))) return std::nullopt;
  const int64_t factor = rule.operands[operand][placement.axis];
  return factor < 0 ? std::nullopt : splitAlong(op, rule, factor, placement);
}

std::optional<Choice> yielding(Operation* op, const ShardingRule& rule, const Placement& result) {
  if (rule.regroups) {
    const std::optional<Placement> operand =
        result.reshaped(typeOf(op->getResult(0)).getShape(), typeOf(op->getOperand(0)).getShape());
    return operand ? std::optional(Choice{{*operand}, result}) : std::nullopt;
  }
  const int64_t factor = rule.result[result.axis];
  return factor < 0 || rule.mask ? std::nullopt : splitAlong(op, rule, factor, result);
}

int64_t bytesGathered(Operation* op, const Choice& choice) {
  int64_t bytes = 0;
  for (auto [operand, wanted] : llvm::zip(op->getOperands(), choice.operands)) {
    if (placementOf(operand).isSplit() && placementOf(operand) != wanted) {
      bytes += 1 + typeOf(operand).bytes().typical();
    }
  }
  return bytes;
}

std::optional<Choice> keepingPartial(Operation* op, llvm::ArrayRef<unsigned> linear) {
  const Placement sum = Placement::partial(Reduction::Sum);
  Builder b(op->getContext());
  Choice choice;
  for (auto [index, operand] : llvm::enumerate(op->getOperands())) {
    const bool isTerm = llvm::is_contained(linear, index);
    const bool partial = isTerm && placementOf(operand) == sum;
    // Zeros are a partial sum of zeros.
    if (placementOf(operand).isSplit() || (isTerm && !partial && constantValue(b(operand)) != 0))
      return std::nullopt;
    choice.operands.push_back(partial ? sum : Placement());
    if (partial) choice.result = sum;
  }
  return choice.result == sum ? std::optional(choice) : std::nullopt;
}

}  // namespace lockstep
