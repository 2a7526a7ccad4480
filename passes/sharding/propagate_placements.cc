// Gives every tensor a placement, starting from the inputs' batch axes.
//
// Each op's sharding rule says which of its axes go together. The op is split along the factor that
// its split operands agree on, and an operand that is placed otherwise gets an ls.reshard. A
// partial sum passes through linear ops, so that a weight's gradients are added up before they are
// reduced. Shapes stay those of the whole batch: the program still means what it meant on one
// device.
//
// A predicate is replicated, so all ranks go the same way. A loop's carry has the placement that
// its body gives back, which trials on copies of the body find.
//
// The context and tensor axes go through the same walk, from other starting points.

#include "mlir/IR/OwningOpRef.h"
#include "ops/collectives.h"
#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "ops/core/location.h"
#include "ops/generators.h"
#include "ops/mesh.h"
#include "ops/pointwise.h"
#include "passes/passes.h"
#include "passes/sharding/propagation.h"
#include "passes/sharding/raggedness.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// The types of an op's operands and results, as they are to be placed.
constexpr llvm::StringLiteral kPrescribed = "prescribed";

std::optional<Choice> takePrescribed(Operation* op) {
  const auto types = llvm::cast_if_present<mlir::ArrayAttr>(op->removeAttr(kPrescribed));
  if (!types) return std::nullopt;
  Choice choice;
  for (const mlir::Type type : types.getAsValueRange<mlir::TypeAttr>()) {
    const Placement placement = llvm::cast<TensorType>(type).getPlacement();
    choice.operands.size() < op->getNumOperands() ? choice.operands.push_back(placement)
                                                  : choice.results.push_back(placement);
  }
  return choice;
}

// Whether it is better to reduce the op's result than its operands. It is not if an operand has
// another user, and so will be reduced anyway, or if the op only repeats it. Nor is it if an
// operand comes from another stage, as a tied weight's gradient does: that is sent once, when it is
// complete.
bool savesReductions(Operation* op) {
  auto view = llvm::dyn_cast<View>(op);
  const auto isTerm = [&](Value operand) {
    const bool sent =
        typeOf(operand).elements().isFixed() &&
        sourceOf(operand.getLoc()).stage != sourceOf(op->getOperand(0).getLoc()).stage;
    return placementOf(operand).isPartial() && operand.hasOneUse() && !sent;
  };
  // A gradient is added up over the micro-batches, and cut into ZeRO's shards, before another axis
  // reduces it.
  return !(view && view.repeatsElements()) && !llvm::isa<MeshAllReduceOp>(op) &&
         llvm::all_of(op->getOperands(), isTerm);
}

// For an op that cannot keep its first operand's split: one along another axis, the longest that
// will do. An all-to-all then takes the place of a gather, and the work stays divided.
std::optional<Choice> alongAnotherAxis(Operation* op, const ShardingRule& rule, const Size& batch) {
  const TensorType type = typeOf(op->getOperand(0));
  const Placement given = type.getPlacement();
  std::optional<Choice> best;
  // A few rows would leave most ranks idle.
  int64_t most = llvm::isa<LibraryCall>(op) ? 1 : 63;
  for (int64_t axis = 0; given.isSplit() && !rule.regroups && axis < type.rank(); ++axis) {
    if (axis == given.axis || !type.dim(axis).isConstant() || mayHoldRows(type, axis, batch))
      continue;
    const Placement whole = Placement::divided(given.over, axis, type.dim(axis));
    llvm::SmallVector<Placement> splits = coarserThan(whole);
    splits.insert(splits.begin(), whole);
    for (const Placement& split : splits) {
      if (split.rows.offset() <= most) break;
      std::optional<Choice> choice = following(op, rule, 0, split);
      if (!choice || !choice->results.front().isSplit()) continue;
      most = split.rows.offset();
      best = std::move(choice);
    }
  }
  return best;
}

// A carry that is partial is a running total, and is reduced once, after its loop.
bool addsToPartialCarry(Operation* op) {
  return llvm::any_of(op->getOperands(), [](Value operand) {
    return llvm::isa<mlir::BlockArgument>(operand) && placementOf(operand).isPartial();
  });
}

Placement shifted(const Placement& placement, int64_t axes) {
  return placement.isSplit() ? placement.along(placement.axis + axes, placement.run) : placement;
}

// The split in which all the users of a replicated value take it, if there is one.
Placement wantedSplit(Value value) {
  Placement wanted;
  for (Operation* user : value.getUsers()) {
    if (user->use_empty() && user->getNumResults() > 0) continue;
    if (!llvm::isa<ReshardOp>(user)) return {};
    wanted = placementOf(user->getResult(0));
  }
  return wanted;
}

class Propagator {
 public:
  Propagator(Pass& pass, MeshAxis over)
      : b_(pass.b), over_(over), wholeBatch_(batchOf(pass.body())), ragged_(pass, over) {}

  void run(mlir::Block& block) {
    for (Operation* op : llvm::to_vector(llvm::make_pointer_range(block))) {
      b_.moveBefore(op);
      if (auto input = llvm::dyn_cast<InputOp>(op)) {
        placeInput(input);
      } else if (auto output = llvm::dyn_cast<OutputOp>(op)) {
        placeOutput(output);
      } else if (auto loop = llvm::dyn_cast<LoopOp>(op)) {
        placeLoop(loop);
      } else if (auto cond = llvm::dyn_cast<CondOp>(op)) {
        placeCond(cond);
      } else if (isControl(op)) {
        placeTrips(op);
      } else if (llvm::isa<YieldOp>(op)) {
        if (isControl(block.getParentOp())) return;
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
    runInside(*loop.getBody());
    ragged_.follow(loop);
  }

  // What is resharded in a body is of no use after it.
  void runInside(mlir::Block& body, llvm::function_ref<void()> atEnd = [] {}) {
    run(body);
    atEnd();
    forgetInside(body);
  }

  void forgetInside(mlir::Block& body) {
    for (auto entry = resharded_.begin(); entry != resharded_.end(); ++entry) {
      if (body.getParent()->isAncestor(entry->second.getParentRegion())) resharded_.erase(entry);
    }
  }

  bool isZeros(Value value) { return constantValue(b_(value)) == 0; }

  // Zeros serve as a partial sum as they are.
  void give(Operation* op, llvm::ArrayRef<Placement> wanted) {
    for (auto [operand, placement] : llvm::zip(op->getOpOperands(), wanted)) {
      if (!placement.isPartial()) adoptOperand(operand, placement, /*exclusive=*/true);
    }
  }

  void placeCond(CondOp op) {
    give(op, Placement());
    const auto bodies = bodiesOf(op);
    for (mlir::Block* body : bodies) runInside(*body);
    llvm::SmallVector<Placement> results;
    for (auto [x, y] :
         llvm::zip(bodies[0]->back().getOperands(), bodies[1]->back().getOperands())) {
      const Placement sum = Placement::partial(Reduction::Sum);
      const Placement a = placementOf(x);
      const Placement b = placementOf(y);
      results.push_back(a == b || a.isSplit()                                  ? a
                        : b.isSplit()                                          ? b
                        : (a == sum && isZeros(y)) || (b == sum && isZeros(x)) ? sum
                                                                               : Placement());
    }
    for (mlir::Block* body : bodies) {
      give(&body->back(), results);
      forgetInside(*body);
    }
    for (auto [result, placement] : llvm::zip(op->getResults(), results))
      result.setType(typeOf(result).with(placement));
    ragged_.followControl(op);
  }

  // How a loop's body takes its arguments.
  struct Arguments {
    llvm::SmallVector<Placement> placements;
    llvm::SmallVector<Value> sources;  // each differs among the ranks if this does
    bool operator==(const Arguments&) const = default;
  };

  Arguments firstGuess(Operation* loop) {
    Arguments guess{.sources = loop->getOperands()};
    const Placement sum = Placement::partial(Reduction::Sum);
    for (const mlir::BlockArgument argument : loop->getRegion(0).getArguments()) {
      const Value operand = loop->getOperand(argument.getArgNumber());
      const Placement given = placementOf(operand);
      if (argument.getArgNumber() >= carriesOf(loop)) {
        guess.placements.push_back(given.isSplit() && given.axis > 0 ? shifted(given, -1)
                                                                     : Placement());
        continue;
      }
      const bool totals = (given == sum || isZeros(operand)) && argument.hasOneUse() &&
                          argument.user_begin()->hasTrait<Addition>();
      guess.placements.push_back(given.isSplit() ? given : totals ? sum : Placement());
    }
    return guess;
  }

  void enter(Operation* loop, const Arguments& arguments) {
    for (auto [argument, placement, source] :
         llvm::zip(loop->getRegion(0).getArguments(), arguments.placements, arguments.sources)) {
      argument.setType(typeOf(argument).with(placement));
      if (placement.isReplicated()) ragged_.inherit(argument, source);
    }
  }

  // An argument goes from partial to replicated to split and never back, so the trials end.
  Arguments afterTrial(Operation* loop, Arguments guess) {
    b_.moveBefore(loop);
    Operation* trial = b_.clone(*loop);
    mlir::Block& body = trial->getRegion(0).front();
    enter(trial, guess);
    runInside(body);
    for (auto [i, placement] : llvm::enumerate(guess.placements)) {
      if (i >= carriesOf(loop)) {
        if (placement.isReplicated() && placementOf(loop->getOperand(i)).isReplicated())
          placement = wantedSplit(body.getArgument(i));
        continue;
      }
      const Value next = body.back().getOperand(i);
      if (placementOf(next).isSplit() && !placement.isSplit()) placement = placementOf(next);
      if (placement.isPartial() && placementOf(next) != placement) placement = {};
      if (ragged_.differs(next) && !ragged_.differs(guess.sources[i])) guess.sources[i] = next;
    }
    trial->dropAllReferences();
    trial->remove();
    trials_.emplace_back(trial);
    return guess;
  }

  void placeTrips(Operation* loop) {
    Arguments arguments = firstGuess(loop);
    for (Arguments before; before != arguments;) arguments = afterTrial(loop, before = arguments);
    const size_t carries = carriesOf(loop);
    llvm::SmallVector<Placement> operands = arguments.placements;
    for (Placement& stack : llvm::drop_begin(operands, carries)) stack = shifted(stack, 1);
    give(loop, operands);
    enter(loop, arguments);
    Operation* yield = &loop->getRegion(0).front().back();
    runInside(*yield->getBlock(),
              [&] { give(yield, llvm::ArrayRef(operands).take_front(carries)); });
    for (auto [i, result] : llvm::enumerate(loop->getResults())) {
      result.setType(typeOf(result).with(
          i < carries ? operands[i] : shifted(placementOf(yield->getOperand(i)), 1)));
    }
    ragged_.followControl(loop);
  }

  // For the ops that name a placement themselves.
  bool placeAsAsked(Operation* op) {
    if (over_ != MeshAxis::Data) return llvm::isa<StateOp, ReshardOp, KeepOp>(op);
    if (auto state = llvm::dyn_cast<StateOp>(op); state && state.getWhole()) {
      state.getResult().setType(
          state.getType().with(Placement::evenly(state.getType().elements())));
      return true;
    }
    if (auto vector = llvm::dyn_cast<DivideRowsOp>(op)) {
      const std::optional<Size> run =
          batch_.isConstant() ? std::nullopt : exactDiv(vector.getType().dim(0), batch_);
      const bool divides = run && *run != 0 && !ragged_.differs(vector.getOperand());
      adoptOperand(op->getOpOperand(0), divides ? Placement::split(0, batch_, *run) : Placement(),
                   /*exclusive=*/true);
      vector.replaceAllUsesWith(op->getOperand(0));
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
    if (const std::optional<int64_t> axis = input.getBatchAxis(); axis && over_ == MeshAxis::Data) {
      batch_ = input.getType().dim(*axis);
      input.getResult().setType(input.getType().with(Placement::split(*axis, batch_)));
    }
    ragged_.follow(input);
  }

  // Rows of the batch may stay on their ranks; the runtime joins them.
  void placeOutput(OutputOp output) {
    const Value value = output.getValue();
    if (over_ != MeshAxis::Data) return output->setOperand(0, replicated(value));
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
    const std::optional<Choice> prescribed = takePrescribed(op);
    const std::optional<ShardingRule> found = shardingRuleOf(op, over_);
    if (!found) return best;
    const ShardingRule& rule = *found;

    for (const auto& linear : rule.linearIn) {
      const std::optional<Choice> choice = keepingPartial(op, linear);
      if (choice && (savesReductions(op) || addsToPartialCarry(op) || ragged_.mustStayPartial(op)))
        return *choice;
    }
    if (prescribed) return *prescribed;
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
      const std::optional<Choice> choice =
          following(op, rule, operand, placementOf(op->getOperand(operand)));
      if (choice && bytesGathered(op, *choice) < bytesGathered(op, best)) best = *choice;
    }
    if (over_ == MeshAxis::Context && op->getNumOperands() > 0 && best == unsplit(op))
      return alongAnotherAxis(op, rule, wholeBatch_).value_or(best);
    return best;
  }

  void adoptOperand(mlir::OpOperand& operand, const Placement& wanted, bool exclusive) {
    if (placementOf(operand.get()) == wanted) return;
    b_.moveBefore(operand.getOwner());
    const Value whole = replicated(operand.get());
    b_.moveBefore(operand.getOwner());
    operand.set(wanted.isSplit() ? sharded(whole, wanted, exclusive) : whole);
  }

  void adopt(Operation* op, const Choice& choice, bool exclusive) {
    for (auto [operand, wanted] : llvm::zip(op->getOpOperands(), choice.operands))
      adoptOperand(operand, wanted, exclusive);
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
    if (auto shard = value.getDefiningOp<ReshardOp>(); shard && over_ != MeshAxis::Data)
      return shard.getOperand();
    const std::pair<Value, mlir::Type> key = {value, typeOf(value).with(Placement())};
    if (const Value known = resharded_.lookup(key)) return known;
    // A tensor and its transpose, as in a product and its gradient, share one gather. What a
    // broadcast repeats is sent once.
    if (auto view = value.getDefiningOp<View>();
        view && placementOf(value).isSplit() &&
        (view.permutesAxes() || (view.addsAxes() && over_ != MeshAxis::Data))) {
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
    b_.setInsertionPointAfterValue(partial);
    b_.setLocation(partial.getLoc());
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
    const std::optional<ShardingRule> rule = shardingRuleOf(producer, over_);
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
  const MeshAxis over_;
  const Size wholeBatch_;
  Raggedness ragged_;
  Size batch_;  // along the data axis only
  llvm::DenseMap<std::pair<Value, mlir::Type>, Value> resharded_;
  llvm::DenseSet<Operation*> repeated_;  // ops that a split copy has replaced
  // Kept until the end, so that no new value takes the address of one that the tables above know.
  std::vector<mlir::OwningOpRef<Operation*>> trials_;
};

}  // namespace

void prescribe(Operation* op, const Choice& choice) {
  llvm::SmallVector<mlir::Type> types;
  for (auto [operand, placement] : llvm::zip(op->getOperands(), choice.operands))
    types.push_back(typeOf(operand).with(placement));
  for (auto [result, placement] : llvm::zip(op->getResults(), choice.results))
    types.push_back(typeOf(result).with(placement));
  op->setAttr(kPrescribed, mlir::Builder(op).getTypeArrayAttr(types));
}

void propagateAlong(Pass& pass, MeshAxis over) {
  Propagator(pass, over).run(pass.body());
  removeDeadOps(pass.body());
}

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
  propagateAlong(pass, MeshAxis::Data);
}

}  // namespace lockstep
