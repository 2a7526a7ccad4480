#include "passes/sharding/split_regions.h"

#include <deque>

#include "passes/analysis/work.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// A collective in the middle of a pass takes as long as sending this much.
constexpr double kLatencyBytes = 16 << 10;
constexpr size_t kMostCoarser = 3;
constexpr size_t kMostTrials = 24;

bool isSplit(const Placement& placement) { return placement.isSplit(); }

double costOf(Value moved) {
  return typicalBytes(moved) + (typeOf(moved).elements().isFixed() ? 0 : kLatencyBytes);
}

// Partial tensors are added up before they are reduced, so those of one sum count once.
Value sumOf(Value term) {
  while (term.hasOneUse()) {
    Operation* user = *term.user_begin();
    auto view = llvm::dyn_cast<View>(user);
    if (!user->hasTrait<Addition>() && !user->hasTrait<Conversion>() &&
        !(view && !view.repeatsElements() && !view.dropsElements()))
      break;
    term = user->getResult(0);
  }
  return term;
}

bool includes(const Placement& outer, const Placement& inner) {
  return exactDiv(inner.run, outer.run) && exactDiv(outer.rows * outer.run, inner.rows * inner.run);
}

}  // namespace

class RegionFinder::Growth {
 public:
  Growth(const RegionFinder& finder, Value seed, const Placement& split)
      : finder_(finder), region_{.seed = seed, .split = split} {
    reach(seed, split);
  }

  SplitRegion run() && {
    for (; !open_.empty(); open_.pop_front()) {
      const auto [value, split] = open_.front();
      if (!visitProducer(value, split)) continue;
      region_.values.insert(value);
      for (mlir::OpOperand& use : value.getUses()) visitUser(use, split);
    }
    return std::move(region_);
  }

 private:
  using Option = llvm::function_ref<std::optional<Choice>(const Placement&)>;

  void reach(Value value, const Placement& split) {
    if (reached_.insert({value, typeOf(value).with(split)}).second)
      open_.emplace_back(value, split);
  }

  // False if each user can make its own part of the value, so that they have nothing in common.
  bool visitProducer(Value value, const Placement& split) {
    if (!finder_.isWeighted(value)) return false;
    auto result = llvm::dyn_cast<mlir::OpResult>(value);
    Operation* op = producerOf(value);
    const ShardingRule* rule = result ? finder_.ruleOf(op) : nullptr;
    const auto option = [&](const Placement& p) -> std::optional<Choice> {
      if (llvm::isa<StateOp>(op)) return Choice{.results = {p}};
      return rule ? yielding(result, *rule, p) : std::nullopt;
    };
    if (llvm::isa<View>(op)) {
      const std::optional<Choice> choice = option(split);
      if (choice && llvm::none_of(choice->operands, isSplit)) return false;
    }
    visit(op, value, split, option,
          [&](const Choice& choice) { return choice.results[result.getResultNumber()]; });
    return true;
  }

  void visitUser(mlir::OpOperand& use, const Placement& split) {
    Operation* op = use.getOwner();
    if (llvm::isa<KeepOp>(op)) return;
    const ShardingRule* rule = finder_.ruleOf(op);
    const unsigned number = use.getOperandNumber();
    const auto option = [&](const Placement& p) -> std::optional<Choice> {
      if (llvm::isa<UpdateOp>(op)) return Choice{.operands = {p, p}};
      return rule ? following(op, *rule, number, p) : std::nullopt;
    };
    visit(op, use.get(), split, option,
          [&](const Choice& choice) { return choice.operands[number]; });
  }

  // `port` gives the value's placement in a choice for the op.
  void visit(Operation* op, Value value, const Placement& split, Option option,
             llvm::function_ref<Placement(const Choice&)> port) {
    if (const Choice* claim = finder_.claimOn(op)) {
      if (port(*claim) != split)
        pay(region_.crossing, port(*claim).isPartial() ? sumOf(value) : value);
    } else if (const auto* own = region_.ops.find(op); own != region_.ops.end()) {
      if (port(own->second) != split) pay(region_.traffic, value);
    } else if (const std::optional<Choice> choice = option(split)) {
      add(op, *choice);
    } else {
      pay(region_.traffic, value);
      if (region_.coarser.empty() && finder_.ruleOf(op)) findCoarser(split, option);
    }
  }

  void pay(double& total, Value moved) {
    if (paid_.insert(moved).second) total += costOf(moved);
  }

  void add(Operation* op, const Choice& choice) {
    region_.ops.insert({op, choice});
    region_.work += libraryWork(op);
    if (llvm::isa<StateOp>(op)) region_.stateBytes += typicalBytes(op->getResult(0));
    bool takesWeight = false;
    for (auto [operand, placement] : llvm::zip(op->getOperands(), choice.operands)) {
      if (!placement.isSplit()) continue;
      reach(operand, placement);
      takesWeight |= finder_.isWeighted(operand) && !finder_.isOfBatch(operand);
    }
    for (auto [result, placement] : llvm::zip(op->getResults(), choice.results))
      placement.isSplit() ? reach(result, placement) : pay(region_.traffic, sumOf(result));
    const bool looksUp = takesWeight && op->getNumOperands() > 1 &&
                         llvm::any_of(choice.results, std::not_fn(isSplit));
    if (!looksUp && !llvm::isa<LibraryCall>(op)) return;
    region_.dividesWeight |= takesWeight;
    double largest = costOf(op->getResult(0));
    for (const Value operand : op->getOperands()) largest = std::max(largest, costOf(operand));
    // A lookup's gradient is no call to a library, so the lookup stands for both.
    region_.productBytes += largest * (llvm::isa<LibraryCall>(op) ? 1 : 2);
  }

  void findCoarser(const Placement& split, Option option) {
    llvm::SmallVector<Placement> found;
    for (const Placement& other : coarserThan(split)) {
      if (found.size() == kMostCoarser) break;
      if (llvm::any_of(found, [&](const Placement& p) { return includes(p, other); }) ||
          !option(other))
        continue;
      found.push_back(other);
      Placement& seed = region_.coarser.emplace_back(region_.split);
      seed.rows = other.rows;
      seed.run *= floorDiv(other.run, split.run);
    }
  }

  const RegionFinder& finder_;
  SplitRegion region_;
  std::deque<std::pair<Value, Placement>> open_;
  llvm::DenseSet<std::pair<Value, mlir::Type>> reached_;
  llvm::DenseSet<Value> paid_;
};

RegionFinder::RegionFinder(Pass& pass) {
  for (Operation* op : pass.ops()) {
    if (std::optional<ShardingRule> rule = shardingRuleOf(op, MeshAxis::Tensor))
      rules_.try_emplace(op, *std::move(rule));
    const auto inputs = inputsOf(op);
    auto state = llvm::dyn_cast<StateOp>(op);
    if (state ? state.getKind() != "constant" && state.getType().elements() != 1
              : llvm::any_of(inputs, [&](Value x) { return isWeighted(x); }))
      weighted_.insert(op);
    if (llvm::isa<InputOp>(op) || llvm::any_of(inputs, [&](Value x) { return isOfBatch(x); }))
      ofBatch_.insert(op);
  }
}

const ShardingRule* RegionFinder::ruleOf(Operation* op) const {
  const auto found = rules_.find(op);
  return found == rules_.end() ? nullptr : &found->second;
}

const Choice* RegionFinder::claimOn(Operation* op) const {
  const auto found = claimed_.find(op);
  return found == claimed_.end() ? nullptr : &found->second;
}

SplitRegion RegionFinder::grow(Value seed, const Placement& split) const {
  return Growth(*this, seed, split).run();
}

SplitRegion RegionFinder::cheapest(Value seed, const Placement& split,
                                   llvm::function_ref<double(const SplitRegion&)> cost) const {
  SplitRegion best;
  llvm::SmallVector<Placement> splits = {split};
  for (size_t next = 0; next < std::min(splits.size(), kMostTrials); ++next) {
    SplitRegion region = grow(seed, splits[next]);
    for (const Placement& other : region.coarser) {
      if (!llvm::is_contained(splits, other)) splits.push_back(other);
    }
    if (next == 0 || cost(region) < cost(best)) best = std::move(region);
  }
  return best;
}

}  // namespace lockstep
