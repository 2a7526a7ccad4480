#include "passes/sharding/sharding_choices.h"

#include "ops/collectives.h"
#include "ops/core/blocks.h"

#include "ops/generators.h"
#include "ops/program.h"

namespace lockstep {

using mlir::Operation;
using mlir::Value;
using Limit = ShardingRule::Limit;

namespace {

// The split of an axis with this extent, if the op is split by the rows of `like`.
std::optional<Placement> splitOf(const Size& extent, Placement like, const Limit& limit) {
  if (like.folded && limit.kind != Limit::Kind::Any) return std::nullopt;
  if (limit.kind == Limit::Kind::Shifted) {
    like.rows = extent;
    like.run = 1;
  } else if (limit.kind == Limit::Kind::Grouped) {
    if (!exactDiv(limit.size, like.rows)) return std::nullopt;
    like.run = floorDiv(extent, like.rows);
  } else if (limit.kind == Limit::Kind::Periodic && !exactDiv(limit.size, like.rows * like.run)) {
    return std::nullopt;
  }
  return exactDiv(extent, like.rows * like.run) ? std::optional(like) : std::nullopt;
}

Shape divisorsOf(const Size& size) {
  if (!size.isConstant() && (size.terms().size() > 1 || size.offset() != 0)) return {1, size};
  const Term term = size.isConstant() ? Term{size.offset(), {}} : size.terms().front();
  Shape divisors;
  for (int64_t small = 1; small <= term.coefficient / small; ++small) {
    if (term.coefficient % small != 0) continue;
    divisors.push_back(small);
    if (small * small != term.coefficient) divisors.push_back(term.coefficient / small);
  }
  for (const AtomRef& atom : term.atoms) {
    for (size_t i = 0, known = divisors.size(); i < known; ++i)
      divisors.push_back(divisors[i] * Size(atom));
  }
  llvm::stable_sort(divisors,
                    [](const Size& a, const Size& b) { return a.typical() < b.typical(); });
  return divisors;
}

}  // namespace

bool isContiguous(Value value) {
  const Placement p = placementOf(value);
  return p.isSplit() && p.rows * p.run == typeOf(value).dim(p.axis);
}

Size batchOf(mlir::Block& body) {
  for (InputOp input : body.getOps<InputOp>()) {
    if (const std::optional<int64_t> axis = input.getBatchAxis()) return input.getType().dim(*axis);
  }
  return 1;
}

bool mayHoldRows(TensorType type, int64_t axis, const Size& batch) {
  if (batch == 1 || !exactDiv(type.dim(axis), batch)) return false;
  return !batch.isConstant() || axis == 0 || (axis == 1 && type.dim(axis) == batch);
}

Operation* findMeetingOfRows(Operation* op) {
  for (const auto ops = withInnerOps(op); Operation* inner : llvm::drop_begin(ops)) {
    const bool meets =
        llvm::isa<ReshardOp>(inner) ? !inner->use_empty() : llvm::isa<DefinesSize>(inner);
    if (meets && !placementOf(inner->getOperand(0)).isReplicated()) return inner;
  }
  return nullptr;
}

std::optional<ShardingRule> shardingRuleOf(Operation* op, MeshAxis over) {
  // These ask something of the data axis alone.
  if (over != MeshAxis::Data && llvm::isa<ShardFlatOp, UnshardFlatOp, DivideRowsOp>(op)) {
    ShardingRule rule = ShardingRule::alike(1, 1);
    rule.linearIn = {{0}};
    return rule;
  }
  auto shardable = llvm::dyn_cast<Shardable>(op);
  if (!shardable) return std::nullopt;
  ShardingRule rule = shardable.shardingRule();
  expect(rule.regroups || (rule.operands.size() == op->getNumOperands() &&
                           rule.results.size() == op->getNumResults()),
         "this op's sharding rule leaves out an operand or a result, which is a bug in Lockstep");
  if (over == MeshAxis::Data) return rule.forRows();
  if (rule.mask) return std::nullopt;
  // Only replicas may each go on with their own result.
  for (const int64_t factor : rule.reduction ? Axes() : rule.operands.front()) {
    if (!llvm::is_contained(rule.results.front(), factor)) rule.keepWhole(factor);
  }
  for (const Limit& limit : rule.limits) {
    if (limit.kind == Limit::Kind::Shifted && over != MeshAxis::Context)
      rule.keepWhole(limit.factor);
  }
  return rule;
}

Choice unsplit(Operation* op) {
  Choice choice;
  choice.operands.resize(op->getNumOperands());
  choice.results.resize(op->getNumResults());
  return choice;
}

std::optional<Choice> splitAlong(Operation* op, const ShardingRule& rule, int64_t factor,
                                 const Placement& like) {
  bool possible = true;
  const auto* found =
      llvm::find_if(rule.limits, [&](const Limit& limit) { return limit.factor == factor; });
  const Limit limit = found == rule.limits.end() ? Limit{factor} : *found;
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
      const std::optional<Placement> own =
          splitOf(type.dim(axis), like.along(axis, like.run), limit);
      possible &= own.has_value();
      return own.value_or(otherwise);
    }
    return otherwise;
  };
  Choice choice;
  for (auto [factors, operand] : llvm::zip(rule.operands, op->getOperands())) {
    choice.operands.push_back(place(factors, operand, {}));
  }
  for (auto [factors, result] : llvm::zip(rule.results, op->getResults())) {
    choice.results.push_back(
        place(factors, result, rule.reduction ? Placement::partial(*rule.reduction) : Placement()));
  }
  return possible ? std::optional(choice) : std::nullopt;
}

std::optional<Choice> following(Operation* op, const ShardingRule& rule, unsigned operand,
                                const Placement& given) {
  const Value value = op->getOperand(operand);
  if (!given.isSplit()) return std::nullopt;
  if (rule.regroups) {
    const std::optional<Placement> result =
        given.reshaped(typeOf(value).getShape(), typeOf(op->getResult(0)).getShape());
    return result ? std::optional(Choice{{given}, {*result}}) : std::nullopt;
  }
  if (rule.mask && (operand != rule.mask || !isContiguous(value))) return std::nullopt;
  const int64_t factor = rule.operands[operand][given.axis];
  std::optional<Choice> choice = factor < 0 ? std::nullopt : splitAlong(op, rule, factor, given);
  return choice && choice->operands[operand] == given ? choice : std::nullopt;
}

std::optional<Choice> yielding(mlir::OpResult result, const ShardingRule& rule,
                               const Placement& wanted) {
  Operation* op = result.getOwner();
  if (rule.regroups) {
    const std::optional<Placement> operand =
        wanted.reshaped(typeOf(result).getShape(), typeOf(op->getOperand(0)).getShape());
    return operand ? std::optional(Choice{{*operand}, {wanted}}) : std::nullopt;
  }
  const int64_t factor = rule.results[result.getResultNumber()][wanted.axis];
  std::optional<Choice> choice =
      factor < 0 || rule.mask ? std::nullopt : splitAlong(op, rule, factor, wanted);
  return choice && choice->results[result.getResultNumber()] == wanted ? choice : std::nullopt;
}

llvm::SmallVector<Placement> coarserThan(const Placement& split) {
  llvm::SmallVector<Placement> splits;
  const Shape divisors = divisorsOf(split.rows);
  for (const Size& rows : llvm::reverse(divisors)) {
    if (rows == 1 || rows == split.rows) continue;
    const Size rest = floorDiv(split.rows, rows);
    for (const Size& joined : llvm::reverse(divisors)) {
      if (!exactDiv(rest, joined)) continue;
      splits.push_back(split.along(split.axis, split.run * joined));
      splits.back().rows = rows;
    }
  }
  return splits;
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
  }
  choice.results.assign(op->getNumResults(), sum);
  return llvm::is_contained(choice.operands, sum) ? std::optional(choice) : std::nullopt;
}

}  // namespace lockstep
