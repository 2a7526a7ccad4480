// Gives every tensor a placement, starting from the inputs' batch axes.
//
// Each op's sharding rule says which of its axes go together. The op is split along the factor that
// its split operands agree on, and an operand that is placed otherwise gets an ls.reshard. A
// partial sum passes through linear ops, so that a weight's gradients are added up before they are
// reduced. Shapes stay those of the whole batch: the program still means what it meant on one
// device.

#include "llvm/Support/SaveAndRestore.h"
#include "ops/collectives.h"
#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "ops/pointwise.h"
#include "passes/passes.h"
#include "passes/sharding/raggedness.h"
#include "passes/sharding/sharding_choices.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// Whether it is better to reduce the op's result than its operands. It is not if an operand has
// another user, and so will be reduced anyway, or if the op only repeats it.
bool savesReductions(Operation* op) {
  auto view = llvm::dyn_cast<View>(op);
  return !(view && view.repeatsElements()) && llvm::all_of(op->getOperands(), [](Value operand) {
    return placementOf(operand).isPartial() && operand.hasOneUse();
  });
}

class Propagator {
 public:
  explicit Propagator(Pass& pass) : b_(pass.b), ragged_(pass) {}

  void run(mlir::Block& block) {
    for (Operation* op : llvm::to_vector(llvm::make_pointer_range(block))) {
      b_.moveBefore(op);
      if (auto input = llvm::dyn_cast<InputOp>(op)) {
        placeInput(input);
      } else if (auto output = llvm::dyn_cast<OutputOp>(op)) {
        placeOutput(output);
      } else if (auto loop = llvm::dyn_cast<LoopOp>(op)) {
        placeLoop(loop);
      } else if (llvm::isa<YieldOp>(op)) {
        adopt(op, {llvm::map_to_vector<3>(block.getArguments(), placementOf)}, /*exclusive=*/true);
      } else if (placeAsAsked(op)) {
        ragged_.follow(op);
      } else if (const Tensor total = ragged_.countOverRanks(op, batch_)) {
        // The count is a sum over the rows like any other.
        for (Operation* made = op->getNextNode();
             made != total.value().getDefiningOp()->getNextNode(); made = made->getNextNode()) {
          place(made);
        }
        op->getResult(0).replaceAllUsesWith(total.value());
      } else {
        place(op);
      }
    }
  }

 private:
  void place(Operation* op) {
    b_.moveBefore(op);
    adopt(op, choose(op), /*exclusive=*/true);
    ragged_.follow(op);
  }

  // What a loop carries stays split if it starts so, and is otherwise replicated.
  void placeLoop(LoopOp loop) {
    Choice choice;
    for (auto [first, argument] : llvm::zip(loop.getInitial(), loop.getBody()->getArguments())) {
      const Placement placement = placementOf(first).isSplit() ? placementOf(first) : Placement();
      choice.operands.push_back(placement);
      choice.results.push_back(placement);
      argument.setType(typeOf(argument).with(placement));
      ragged_.inherit(argument, first);
    }
    adopt(loop, choice, /*exclusive=*/true);
    // What is resharded in the body is of no use after it.
    const llvm::SaveAndRestore outside(resharded_);
    run(*loop.getBody());
    ragged_.follow(loop);
  }

  // For the ops that name a placement themselves.
  bool placeAsAsked(Operation* op) {
    if (auto state = llvm::dyn_cast<StateOp>(op); state && state.getWhole()) {
      state.getResult().setType(
          state.getType().with(Placement::evenly(state.getType().elements())));
      return true;
    }
    if (!llvm::isa<ShardFlatOp, UnshardFlatOp>(op)) return llvm::isa<PlacementCastOp>(op);
    Value placed = replicated(op->getOperand(0));
    if (llvm::isa<ShardFlatOp>(op))
      placed = reshard(placed, Placement::evenly(typeOf(placed).elements()));
    ragged_.inherit(placed, op->getOperand(0));
    op->getResult(0).replaceAllUsesWith(placed);
    return true;
  }

  void placeInput(InputOp input) {
    if (const std::optional<int64_t> axis = input.getBatchAxis()) {
      batch_ = input.getType().dim(*axis);
      input.getResult().setType(input.getType().with(Placement::split(*axis, batch_)));
    }
    ragged_.follow(input);
  }

  // Rows of the batch may stay on their ranks; the runtime joins them.
  void placeOutput(OutputOp output) {
    const Value value = output.getValue();
    const llvm::ArrayRef<Size> shape = typeOf(value).getShape();
    const Placement placement = placementOf(value);
    const auto* rows = placement.isSplit()
                           ? &shape[placement.axis]
                           : llvm::find_if(shape, [&](const Size& extent) {
                               return !batch_.isConstant() && exactDiv(extent, batch_);
                             });
    if (rows != shape.end()) output.setBatchAxisAttr(b_.getI64IntegerAttr(rows - shape.begin()));
    if (!isContiguous(value) || placement.rows != batch_) output->setOperand(0, replicated(value));
    ragged_.follow(output);
  }

  Choice choose(Operation* op) {
    Choice best = unsplit(op);
    if (llvm::isa<UpdateOp>(op)) best.operands.assign(2, placementOf(op->getOperand(0)));
    const std::optional<ShardingRule> found = shardingRuleOf(op);
    if (!found) return best;
    const ShardingRule& rule = *found;

    for (const auto& linear : rule.linearIn) {
      const std::optional<Choice> choice = keepingPartial(op, linear);
      if (choice && (savesReductions(op) || ragged_.mustStayPartial(op))) return *choice;
    }
    // Rows of different lengths can only be added up by the ranks that have them.
    if (const auto rows = ragged_.wholeRowsOperand(op, batch_);
        rows && !rule.regroups && !rule.mask) {
      const int64_t factor = rule.operands[rows->first][rows->second];
      auto keeps = [&](const Axes& result) { return llvm::is_contained(result, factor); };
      if (factor >= 0 && llvm::none_of(rule.results, keeps)) {
        return splitAlong(op, rule, factor, Placement::split(0, batch_)).value_or(best);
      }
    }
    for (unsigned operand = 0; operand < op->getNumOperands(); ++operand) {
      const std::optional<Choice> choice = following(op, rule, operand);
      if (choice && bytesGathered(op, *choice) < bytesGathered(op, best)) best = *choice;
    }
    return best;
  }

  void adopt(Operation* op, const Choice& choice, bool exclusive) {
    for (auto [operand, wanted] : llvm::zip(op->getOpOperands(), choice.operands)) {
      if (placementOf(operand.get()) == wanted) continue;
      b_.moveBefore(op);
      const Value whole = replicated(operand.get());
      b_.moveBefore(op);
      operand.set(wanted.isSplit() ? sharded(whole, wanted, exclusive) : whole);
    }
    for (auto [result, placement] : llvm::zip_equal(op->getResults(), choice.results))
      result.setType(typeOf(result).with(placement));
  }

  Value reshard(Value value, const Placement& placement) {
    return b_.apply<ReshardOp>({b_(value)}, {}, typeOf(value).with(placement)).value();
  }

  // A reduction starts as soon as it can. A gather is put at the op that needs it, whose line it
  // then names, or before that op's loop if the value comes from outside.
  Value replicated(Value value) {
    if (placementOf(value).isReplicated()) return value;
    const std::pair<Value, mlir::Type> key = {value, typeOf(value).with(Placement())};
    if (const Value known = resharded_.lookup(key)) return known;
    // A tensor and its transpose, as in a product and its gradient, share one gather.
    if (auto view = value.getDefiningOp<View>();
        view && view.permutesAxes() && placementOf(value).isSplit()) {
      const Value whole = viewOn(b_, view, replicated(view->getOperand(0)));
      return resharded_[key] = whole;
    }
    Operation* user = &*b_.getInsertionPoint();
    ragged_.expectSameShape(value, user);
    const mlir::OpBuilder::InsertionGuard guard(b_);
    b_.setInsertionPoint(value.getParentBlock()->findAncestorOpInBlock(*user));
    return resharded_[key] = placementOf(value).isPartial() ? total(value) : reshard(value, {});
  }

  // The ranks' parts are added up in float32 at least.
  Value total(Value partial) {
    b_.moveAfter(partial.getDefiningOp());
    const mlir::Type element = typeOf(partial).getElement();
    if (!isHalf(element)) return reshard(partial, {});
    Value wide = cast(b_(partial), b_.getF32Type()).value();
    wide.setType(typeOf(wide).with(placementOf(partial)));
    return cast(b_(reshard(wide, {})), element).value();
  }

  // Rather than compute a whole tensor and keep a part, computes only the part. If the whole may be
  // needed too, so that the value is not `exclusive` to this use, only cheap ops are repeated.
  Value sharded(Value whole, const Placement& wanted, bool exclusive) {
    const std::pair<Value, mlir::Type> key = {whole, typeOf(whole).with(wanted)};
    if (const Value known = resharded_.lookup(key)) return known;
    Operation* producer = producerOf(whole);
    if (llvm::isa<ReshardOp>(producer) && placementOf(producer->getOperand(0)) == wanted) {
      return producer->getOperand(0);
    }
    exclusive &= llvm::all_of(producer->getUsers(), [&](Operation* user) {
      return user == &*b_.getInsertionPoint() || repeated_.contains(user);
    });
    const std::optional<ShardingRule> rule = shardingRuleOf(producer);
    std::optional<Choice> choice;
    if (rule && producer->getBlock() == b_.getInsertionBlock() &&
        (exclusive || llvm::isa<View, Elemental>(producer))) {
      choice = yielding(llvm::cast<mlir::OpResult>(whole), *rule, wanted);
    }
    if (!choice) return resharded_[key] = reshard(whole, wanted);
    Operation* part = b_.clone(*producer);
    if (exclusive) repeated_.insert(producer);
    adopt(part, *choice, exclusive);
    for (auto [all, own] : llvm::zip(producer->getResults(), part->getResults()))
      resharded_[{all, own.getType()}] = own;
    return resharded_.at(key);
  }

  Builder& b_;
  Raggedness ragged_;
  Size batch_;
  llvm::DenseMap<std::pair<Value, mlir::Type>, Value> resharded_;
  llvm::DenseSet<Operation*> repeated_;  // ops that a split copy has replaced
};

}  // namespace

void propagatePlacements(Pass& pass) {
  const auto isPlaced = [](Value x) { return !placementOf(x).isReplicated(); };
  for (Operation* op : pass.ops()) {
    // An op may have copied the type of an ls.placement_cast. It is placed anew.
    if (!llvm::isa<PlacementCastOp>(op) && llvm::none_of(op->getOperands(), isPlaced) &&
        llvm::any_of(op->getResults(), isPlaced)) {
      pass.fail(op, "this tensor already has a placement",
                "placements follow from the inputs' batch axes; leave them out");
    }
  }
  Propagator(pass).run(pass.body());
  removeDeadOps(pass.body());
}

}  // namespace lockstep
