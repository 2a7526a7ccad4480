// Places the program along the tensor axis, from nothing but the ops' rules and costs.
//
// First come the weights. Each axis of each one seeds a region (see split_regions.h), and the
// regions are claimed in the order of their traffic for the work that they divide. That finds
// hidden widths, heads, channels and the vocabulary, which lie between two products and are reduced
// once. The width of a residual stream would be reduced after every product, so it comes last and
// finds its weights taken.
//
// Then come the activations between those regions. They are split along whichever axis costs least,
// usually the tokens'. An all-reduce thus becomes a reduce-scatter and an all-gather, which send as
// much.

#include <map>
#include <numeric>

#include "passes/analysis/known_sizes.h"
#include "passes/analysis/parameters.h"
#include "passes/passes.h"
#include "passes/sharding/propagation.h"
#include "passes/sharding/split_regions.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

constexpr double kNever = std::numeric_limits<double>::infinity();

// The split of a state that divides these rows of its elements, whatever its shape in the program.
std::optional<Placement> splitOfState(StateOp state, const Size& rows, const Size& inner) {
  const Size elements = state.getType().elements();
  if (rows.offset() < 2 || elements == 0 || !exactDiv(elements, rows * inner)) return std::nullopt;
  return Placement::divided(MeshAxis::Tensor, 0, rows, inner)
      .reshaped(elements, state.getType().getShape());
}

std::optional<Placement> splitOfAxis(StateOp state, int64_t axis) {
  const TensorType whole = state.wholeType();
  return splitOfState(state, whole.dim(axis), product(whole.getShape().drop_front(axis + 1)));
}

class TensorPlacer {
 public:
  explicit TensorPlacer(Pass& pass) : pass_(pass), finder_(pass), known_(pass.program) {}

  void run() {
    obeyShards();
    while (divideWeights()) {
    }
    addPartialsFirst();
    divideActivations();
    for (Operation* op : pass_.ops()) {
      const Choice* choice = finder_.claimOn(op);
      if (auto state = llvm::dyn_cast<StateOp>(op)) {
        place(state, choice ? choice->results.front() : Placement());
      } else if (choice) {
        prescribe(op, *choice);
      }
    }
  }

 private:
  // ------------------------------------------------------------------------------------- weights

  // Traffic for each unit of work or memory that the fullest rank is spared.
  double weightCost(const SplitRegion& region) const {
    const auto isKeptWhole = [&](const auto& entry) { return whole_.contains(entry.first); };
    // One odd product is no reason to split a whole residual stream its way.
    if (!region.dividesWeight || region.crossing > 2 * region.productBytes ||
        llvm::any_of(region.ops, isKeptWhole))
      return kNever;
    const int64_t rows = region.split.rows.offset();
    const int64_t ranks = std::max<int64_t>(2, pass_.recipe.mesh.tensor);
    const double spared =
        1 - static_cast<double>(llvm::divideCeil(rows, ranks)) / static_cast<double>(rows);
    return (region.traffic + region.crossing + 1) / (spared * (region.work + region.stateBytes));
  }

  SplitRegion regionOf(Value weight, const Placement& split) const {
    return finder_.cheapest(weight, split, [&](const SplitRegion& x) { return weightCost(x); });
  }

  // Shares that are whole vectors suit every kernel, and a long axis loses little by them.
  void claimAligned(const SplitRegion& region) {
    constexpr int64_t kVector = 16;
    constexpr int64_t kFewestRows = 64;
    Placement split = region.split;
    const int64_t more = kVector / std::gcd(split.run.offset(), kVector);
    const int64_t rows = split.rows.offset();
    if (more == 1 || rows % more != 0 || rows / more < kFewestRows) return finder_.claim(region);
    split.rows = rows / more;
    split.run *= more;
    finder_.claim(finder_.grow(region.seed, split));
  }

  void obeyShards() {
    std::vector<std::pair<StateOp, int64_t>> asked;
    llvm::DenseSet<Operation*> seen;
    for (const auto& [glob, axis] : llvm::reverse(pass_.recipe.shards)) {
      bool used = false;
      for (StateOp state : pass_.body().getOps<StateOp>()) {
        if (!isInGroup(state, {glob})) continue;
        used = true;
        if (!seen.insert(state).second) continue;
        if (axis && *axis >= state.wholeType().rank()) {
          pass_.fail(pass_.program, "shard names axis " + llvm::Twine(*axis) + " of '" +
                                        state.firstName() + "', whose shape is " +
                                        str(state.wholeType().getShape()));
        }
        axis ? void(asked.emplace_back(state, *axis)) : void(whole_.insert(state));
      }
      if (!used)
        pass_.fail(pass_.program, "shard names '" + glob + "', which matches no parameter");
    }
    for (auto [state, axis] : asked) {
      const std::optional<Placement> split = splitOfAxis(state, axis);
      if (!split) continue;
      const SplitRegion region = regionOf(state, *split);
      // An earlier one may have reached it along another axis, and then it is resharded for its
      // uses.
      asked_[state] = region.split;
      if (!finder_.claimOn(state)) finder_.claim(region);
    }
  }

  // False if it found nothing more to divide.
  bool divideWeights() {
    std::multimap<double, std::pair<Value, Placement>> queue;
    llvm::DenseSet<std::pair<Operation*, int64_t>> covered;  // states and their axes
    for (StateOp state : pass_.body().getOps<StateOp>()) {
      const int64_t rank = state.wholeType().rank();
      if (!isParameter(state) || rank < 2 || finder_.claimOn(state)) continue;
      for (int64_t axis = 0; axis < rank; ++axis) {
        const std::optional<Placement> split = splitOfAxis(state, axis);
        if (!split || covered.contains({state, axis})) continue;
        const SplitRegion region = regionOf(state, *split);
        for (const auto& [op, choice] : region.ops) {
          if (auto other = llvm::dyn_cast<StateOp>(op))
            covered.insert({op, axisOf(other, choice.results.front())});
        }
        if (weightCost(region) < kNever) queue.insert({weightCost(region), {state, region.split}});
      }
    }
    bool found = false;
    while (!queue.empty()) {
      const auto [weight, split] = queue.extract(queue.begin()).mapped();
      if (finder_.claimOn(weight.getDefiningOp())) continue;
      // Its cost may have risen, where others have been claimed since.
      const SplitRegion region = finder_.grow(weight, split);
      const double cost = weightCost(region);
      if (cost == kNever) continue;
      if (!queue.empty() && cost > queue.begin()->first) {
        queue.insert({cost, {weight, split}});
        continue;
      }
      claimAligned(region);
      found = true;
    }
    return found;
  }

  // Of the state's real shape, or -1.
  static int64_t axisOf(StateOp state, const Placement& split) {
    const std::optional<Placement> real =
        split.reshaped(state.getType().getShape(), state.wholeType().getShape());
    return real ? real->axis : -1;
  }

  void place(StateOp state, Placement placement) {
    if (whole_.contains(state)) placement = {};
    placement = asked_.lookup_or(state, placement);
    for (const llvm::StringRef name : state.getNames().getAsValueRange<mlir::StringAttr>()) {
      const auto found = pass_.recipe.layouts.find(name.str());
      if (found == pass_.recipe.layouts.end()) continue;
      const Recipe::Layout& layout = found->second;
      const std::optional<Placement> split = splitOfState(state, layout.rows, layout.inner);
      if (layout.rows > 0 && !split)
        pass_.fail(state, "the layout of '" + name + "' does not fit its shape");
      placement = split.value_or(Placement());
    }
    state.getResult().setType(state.getType().with(placement));
  }

  // --------------------------------------------------------------------------------- activations

  bool isPartial(Value value) const {
    Operation* op = value.getDefiningOp();
    if (!op || !value.hasOneUse()) return false;
    if (const Choice* choice = finder_.claimOn(op))
      return choice->results[llvm::cast<mlir::OpResult>(value).getResultNumber()].isPartial();
    auto view = llvm::dyn_cast<View>(op);
    return ((view && !view.repeatsElements()) || op->hasTrait<Conversion>()) &&
           isPartial(op->getOperand(0));
  }

  // Reorders each chain of sums so that its partial terms meet before any other, and are reduced
  // once. The gradient of what feeds both a residual sum and attention has three of them.
  void addPartialsFirst() {
    const auto isFreeSum = [&](Operation* op) {
      return op && op->hasTrait<Addition>() && !finder_.claimOn(op);
    };
    llvm::DenseSet<Operation*> seen;
    for (const std::vector<Operation*> ops = pass_.ops(); Operation* last : llvm::reverse(ops)) {
      if (!isFreeSum(last) || seen.contains(last)) continue;
      llvm::SmallVector<Operation*> sums = {last};
      llvm::SmallVector<Value> terms;
      for (size_t next = 0; next < sums.size(); ++next) {
        for (const Value term : sums[next]->getOperands()) {
          Operation* op = term.getDefiningOp();
          isFreeSum(op) && term.hasOneUse() && op->getBlock() == last->getBlock()
              ? sums.push_back(op)
              : terms.push_back(term);
        }
      }
      seen.insert_range(sums);
      const auto others =
          std::ranges::stable_partition(terms, [&](Value x) { return isPartial(x); });
      // A weight's gradients are left alone, since they need not all be kept until the last.
      if (others.empty() || terms.size() - others.size() < 2 ||
          typeOf(terms[0]).elements().isFixed())
        continue;
      Value total = terms[0];
      for (auto [sum, term] : llvm::zip(llvm::reverse(sums), llvm::drop_begin(terms))) {
        if (sum != last) sum->moveBefore(last);
        sum->setOperands({total, term});
        total = sum->getResult(0);
      }
    }
  }

  // Where the data axis will split each tensor, as far as following the inputs tells.
  void findRows() {
    for (Operation* op : pass_.ops()) {
      if (auto input = llvm::dyn_cast<InputOp>(op); input && input.getBatchAxis()) {
        const int64_t axis = input.getBatchAxis().value_or(0);
        rows_[input] = Placement::split(axis, batch_);
      }
      const std::optional<ShardingRule> rule = shardingRuleOf(op, MeshAxis::Data);
      for (unsigned i = 0; rule && !rule->mask && i < op->getNumOperands(); ++i) {
        const std::optional<Choice> choice =
            following(op, *rule, i, rows_.lookup(op->getOperand(i)));
        if (!choice) continue;
        for (auto [result, placement] : llvm::zip(op->getResults(), choice->results))
          rows_[result] = placement;
        break;
      }
    }
  }

  // Every way to split it that leaves the batch's rows to the data axis.
  llvm::SmallVector<Placement> splitsOf(Value value) const {
    llvm::SmallVector<Placement> splits;
    const auto offer = [&](int64_t axis, const Size& rows, const Size& run) {
      if (rows.constant().value_or(2) >= 2 && !known_.dependsOnData(rows) &&
          (batch_.isConstant() || !rows.contains(batch_.asSymbol())))
        splits.push_back(Placement::divided(MeshAxis::Tensor, axis, rows, run));
    };
    const Placement rows = rows_.lookup(value);
    for (int64_t axis = 0; axis < typeOf(value).rank(); ++axis) {
      const Size extent = typeOf(value).dim(axis);
      if (rows.isSplit() && rows.axis == axis) {
        offer(axis, rows.run, 1);
        offer(axis, floorDiv(extent, rows.rows * rows.run), rows.rows * rows.run);
      } else {
        // In the backward pass the rows are not known.
        const bool ofRows = !rows.isSplit() && mayHoldRows(typeOf(value), axis, batch_);
        offer(axis, ofRows ? floorDiv(extent, batch_) : extent, 1);
      }
    }
    return splits;
  }

  static double activationCost(const SplitRegion& region) {
    const bool computes =
        llvm::any_of(region.ops, [](const auto& x) { return !llvm::isa<View>(x.first); });
    // One that stops short, as it does with the wrong axis, hands back what it was given.
    return computes && region.traffic < region.crossing ? (region.traffic + 1) / region.crossing
                                                        : kNever;
  }

  void divideActivations() {
    findRows();
    llvm::DenseSet<Value> tried;
    const auto seed = [&](Value value) {
      if (typeOf(value).rank() < 2 || !finder_.isOfBatch(value) || tried.contains(value)) return;
      std::optional<SplitRegion> best;
      for (const Placement& split : splitsOf(value)) {
        SplitRegion region = finder_.cheapest(value, split, activationCost);
        if (!best || activationCost(region) < activationCost(*best)) best = std::move(region);
      }
      if (!best) return;
      tried.insert_range(best->values);
      if (activationCost(*best) < kNever) finder_.claim(*best);
    };
    // What the regions of weights take whole or leave partial.
    std::vector<Value> edges;
    for (Operation* op : pass_.ops()) {
      const Choice* choice = finder_.claimOn(op);
      if (!choice || llvm::isa<Reduces>(op)) continue;
      for (auto [operand, placement] : llvm::zip(op->getOperands(), choice->operands)) {
        if (!placement.isSplit() && llvm::isa<LibraryCall>(op)) edges.push_back(operand);
      }
      for (auto [result, placement] : llvm::zip(op->getResults(), choice->results)) {
        if (!placement.isSplit()) edges.push_back(result);
      }
    }
    llvm::for_each(edges, seed);
  }

  Pass& pass_;
  RegionFinder finder_;
  const KnownSizes known_;
  llvm::DenseSet<Operation*> whole_;  // states, as the recipe asks
  llvm::DenseMap<Operation*, Placement> asked_;
  const Size batch_ = batchOf(pass_.body());
  llvm::DenseMap<Value, Placement> rows_;
};

}  // namespace

void placeTensor(Pass& pass) {
  TensorPlacer(pass).run();
  propagateAlong(pass, MeshAxis::Tensor);
}

}  // namespace lockstep
