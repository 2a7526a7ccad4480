// Cuts a step into programs that together take one step on the union of several batches, while
// holding the activations of only one.
//
// Placements already say where rows meet: at the reshard of a partial tensor. Each such total gets
// a state, to which the batches add in turn, as ranks do. A total may need others first, as a
// gradient needs the count of all the tokens, so the batches go through in rounds. The program of
// round 1, 2, ... computes that round's totals, and the program of round 0 comes last and does the
// rest of the step. A total waits for the latest round that will do, so a mean loss has one round
// that only counts, and one with the forward and the backward pass.

#include "llvm/ADT/MapVector.h"
#include "ops/collectives.h"
#include "ops/control_flow.h"
#include "ops/core/location.h"
#include "ops/generators.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/views.h"
#include "passes/passes.h"
#include "passes/sharding/sharding_choices.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// Each round repeats the work of those before it, and each batch norm takes two more.
constexpr int64_t kMostRounds = 3;
constexpr int64_t kAfterAllRounds = INT64_MAX;

Tensor combine(const Tensor& x, const Tensor& y, Reduction reduction) {
  if (reduction == Reduction::Sum) return x + y;
  if (reduction == Reduction::Product) return x * y;
  return reduction == Reduction::Max ? maximum(x, y) : minimum(x, y);
}

class Accumulator {
 public:
  explicit Accumulator(Pass& pass) : pass_(pass), b_(pass.b) {}

  void run(int64_t round) {
    survey();
    schedule();
    if (round < 0 || round > rounds_)
      pass_.fail(pass_.program, "the step has no round " + llvm::Twine(round));
    const int64_t now = round == 0 ? kAfterAllRounds : round;
    for (Operation* op : ownOps(pass_.body())) {
      if (runsIn(op, now)) continue;
      if (op->getNumResults() == 0) {
        op->erase();
      } else {
        op->walk([](KeepOp check) { check.erase(); });
      }
    }
    b_.setInsertionPointToEnd(&pass_.body());
    // python/lockstep/_loader.py knows the states' names.
    const Tensor first =
        addState(b_, "accumulator.first", "hyperparameter", TensorType::of(b_.getF64Type(), {}), 0);
    for (auto [number, entry] : llvm::enumerate(totals_)) {
      const auto [total, own] = entry;
      if (own > now) continue;
      Value value = total->getResult(0);
      // Under ZeRO, each rank keeps only its shard of a gradient.
      if (value.hasOneUse() && llvm::isa<ReshardOp>(*value.user_begin()) &&
          placementOf(value.user_begin()->getResult(0)).even)
        value = value.user_begin()->getResult(0);
      b_.moveAfter(value.getDefiningOp());
      const Tensor state =
          stateFor(value, "accumulator." + llvm::Twine(own) + "." + llvm::Twine(number));
      if (own < now) {
        value.replaceAllUsesWith(totalIn(state, value).value());
      } else {
        add(state, value, placementOf(total->getOperand(0)).reduction, first);
      }
    }
    if (round != 0) {
      b_.setInsertionPointToEnd(&pass_.body());
      b_.make<OutputOp>(scalar(b_, b_.getF32Type(), 0).value(), {{"name", llvm::StringRef("loss")}},
                        {});
    }
    removeDeadOps(pass_.body());
  }

 private:
  [[noreturn]] void refuse(Operation* op) {
    pass_.fail(op,
               "batches cannot be taken one after another with their union's result: this needs "
               "all their rows at once",
               "join them into one batch; micro_batch and recompute save memory");
  }

  void survey() {
    for (Operation& op : pass_.body()) {
      int64_t depth = 0;
      bool onRows = llvm::any_of(withInnerOps(&op), [](Operation* each) {
        return llvm::any_of(each->getResults(), [](Value x) {
          return placementOf(x).isSplit() && !placementOf(x).even;
        });
      });
      for (const Value operand : inputsOf(&op)) {
        Operation* producer = operand.getDefiningOp();
        depth = std::max(depth, depths_.lookup(producer));
        // A loop or a branch on rows may also give results that belong to none.
        onRows |= onRows_.contains(producer) &&
                  !(isControl(producer) && placementOf(operand).isReplicated());
      }
      if (Operation* meeting = findMeetingOfRows(&op)) refuse(meeting);
      if (llvm::isa<LoopOp>(op) || (llvm::isa<DefinesSize>(op) && (onRows || depth > 0)) ||
          (onRows && llvm::isa<OutputOp>(op)))
        refuse(&op);
      if (onRows && llvm::isa<ReshardOp>(op) && placementOf(op.getResult(0)).isReplicated()) {
        if (!placementOf(op.getOperand(0)).isPartial() ||
            !typeOf(op.getOperand(0)).elements().isFixed() || ++depth > kMostRounds)
          refuse(&op);
        totals_[&op] = 0;
        rounds_ = std::max(rounds_, depth);
      } else if (onRows) {
        onRows_.insert(&op);
      }
      depths_[&op] = depth;
    }
  }

  // Gives each total the round before the earliest that needs it.
  void schedule() {
    llvm::DenseMap<Operation*, int64_t> neededIn;
    for (Operation& op : llvm::reverse(pass_.body())) {
      const bool checksRows = op.getNumResults() == 0 && onRows_.contains(&op);
      int64_t round = checksRows ? rounds_ : neededIn.lookup_or(&op, rounds_ + 1);
      if (isControl(&op) && onRows_.contains(&op)) round = std::min(round, rounds_);
      if (totals_.contains(&op)) {
        totals_[&op] = --round;
        if (round < 1) refuse(&op);
      }
      for (const Value operand : inputsOf(&op)) {
        int64_t& needed = neededIn.try_emplace(operand.getDefiningOp(), round).first->second;
        needed = std::min(needed, round);
      }
    }
  }

  // For an op without results, and for the checks in a loop or a branch.
  bool runsIn(Operation* op, int64_t round) const {
    if (onRows_.contains(op)) return round == rounds_;
    return round == kAfterAllRounds || (depths_.at(op) == 0 && !llvm::isa<UpdateOp, OutputOp>(op));
  }

  // Only the rounds read such a state, so only its size matters. Where a rank has a share of the
  // total, the state is divided as a weight is, or else has room for all of it.
  Tensor stateFor(Value value, const llvm::Twine& name) {
    const Size elements = typeOf(value).elements();
    const Shape shape = {elements.typical()};
    int64_t rows = 0;
    elements.forEachAtom([&](const AtomRef& atom) {
      const int64_t count = atom->kind == Atom::Kind::Share ? atom->lhs.typical() : 0;
      if (count > 0 &&
          elements == share(count, ranksAlong(MeshAxis::Tensor)) * (shape[0].offset() / count))
        rows = count;
    });
    const bool fits = elements.isConstant() || rows > 0;
    const Tensor state =
        addState(b_, name.str(), "optimizer", fits ? typeOf(value) : typeOf(value).with(shape), 0);
    auto op = state.value().getDefiningOp<StateOp>();
    if (rows > 0) op.setDivision(shape, rows, shape[0].offset() / rows);
    if (placementOf(value).even) op.setWholeAttr(ShapeAttr::get(b_.getContext(), shape));
    if (const std::optional<int64_t> stage = sourceOf(value.getLoc()).stage; stage && elements != 1)
      op.setStageAttr(b_.getI64IntegerAttr(*stage));
    return state;
  }

  static Tensor totalIn(const Tensor& state, Value value) {
    const TensorType type = typeOf(value);
    return state.type() == type ? state
                                : reshape(slice(state, 0, 0, type.elements()), type.getShape());
  }

  void add(const Tensor& state, Value value, Reduction reduction, const Tensor& first) {
    const Tensor next =
        select(notEqual(first, 0), b_(value), combine(totalIn(state, value), b_(value), reduction));
    for (Operation* op = next.value().getDefiningOp(); op != value.getDefiningOp();
         op = op->getPrevNode()) {
      const TensorType type = typeOf(op->getResult(0));
      if (type.rank() > 0) op->getResult(0).setType(type.with(placementOf(value)));
    }
    update(state, state.type() == typeOf(value)
                      ? next
                      : pad(reshape(next, next.elements()), 0, 0, state.dim(0)));
  }

  Pass& pass_;
  Builder& b_;
  llvm::DenseSet<Operation*> onRows_;  // whose values belong to one batch
  llvm::DenseMap<Operation*, int64_t>
      depths_;  // how many rounds must come before each op's results
  llvm::MapVector<Operation*, int64_t> totals_;  // with their rounds
  int64_t rounds_ = 0;
};

}  // namespace

void accumulate(Pass& pass) {
  if (const std::optional<int64_t> round = pass.program.getRound()) Accumulator(pass).run(*round);
}

}  // namespace lockstep
