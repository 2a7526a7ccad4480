// Has each rank work on a few of its rows at a time, with the whole batch's result.
//
// Placements already say where rows meet: at a reshard that makes something of theirs replicated.
// The ops on rows that lead to such an exit move into an ls.loop, which adds up the partial
// tensor or puts together the split one, and the reshard follows once. Ops on rows that need an
// exit's result go into a later loop, which computes what they need of the earlier ones again.
//
// What depends on no parameter, such as a count of labels, is simply computed for all rows first.
// So a mean loss takes one pass over the rows, and a contrastive loss three.
//
// Where rows meet more often the program is refused, since it would not save the memory that was
// asked for. A pipeline's micro-batches are there for speed, so it takes the batch whole instead.

#include "mlir/IR/IRMapping.h"
#include "ops/collectives.h"
#include "ops/control_flow.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "ops/views.h"
#include "passes/analysis/parameters.h"
#include "passes/passes.h"
#include "passes/sharding/sharding_choices.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// Each pass repeats the work of those before it, and each batch norm takes two more.
constexpr int kMostPasses = 3;

bool isRows(const Placement& placement) { return placement.isSplit() && !placement.even; }

// What is known about an op before anything is moved.
struct Standing {
  bool onRows = false;         // its results belong to some rows, so a loop may compute them
  bool heavy = false;          // it depends on a parameter, or on which rows are together
  bool exit = false;           // it needs a heavy value on rows for all of this rank's rows
  int pass = 0;                // how many loops must come before it
  Operation* cause = nullptr;  // the earliest exit that it waits for
};
using Standings = llvm::DenseMap<Operation*, Standing>;

// A loop or a branch on rows may also give results that belong to none.
bool isOnRows(const Standings& standings, Value value) {
  Operation* op = value.getDefiningOp();
  return standings.at(op).onRows && !(isControl(op) && placementOf(value).isReplicated());
}

[[noreturn]] void refuse(Pass& pass, Operation* op) {
  pass.fail(
      op,
      "micro-batches cannot give the whole batch's result: from here on, each row depends on all "
      "the others",
      "compile with --inexact-micro-batch to make each micro-batch a batch of its own, or for "
      "batch norm alone with --local-statistics; --recompute saves memory and stays exact");
}

Standings survey(Pass& pass) {
  Standings all;
  llvm::StringMap<Operation*> definitions;
  for (Operation& op : pass.body()) {
    auto state = llvm::dyn_cast<StateOp>(op);
    auto isLocal = [](Operation* each) { return each->hasTrait<DependsOnLocalRows>(); };
    Standing own{.heavy =
                     (state && isParameter(state)) || llvm::any_of(withInnerOps(&op), isLocal)};
    auto waitFor = [&](Operation* other) {
      const Standing& earlier = all.at(other);
      own.heavy |= earlier.heavy;
      if (earlier.pass > own.pass)
        std::tie(own.pass, own.cause) = std::tie(earlier.pass, earlier.cause);
    };
    for (const Value operand : inputsOf(&op)) {
      waitFor(operand.getDefiningOp());
      own.onRows |= isOnRows(all, operand);
    }
    forEachSize(&op, [&](const Size& size) {
      for (const std::string& symbol : size.symbols()) {
        if (Operation* definition = definitions.lookup(symbol)) waitFor(definition);
      }
    });
    if (own.onRows && (op.getNumResults() == 0 ||
                       (llvm::isa<ReshardOp>(op) && placementOf(op.getResult(0)).isReplicated()))) {
      own.onRows = false;
      own.exit =
          own.heavy && op.getNumOperands() == 1 && !op.getOperand(0).getDefiningOp<InputOp>();
      own.pass += own.exit ? 1 : 0;
      if (own.exit && !own.cause) own.cause = &op;
    }
    for (Operation* each : withInnerOps(&op))
      own.onRows |=
          llvm::any_of(each->getResults(), [](Value x) { return isRows(placementOf(x)); });
    if (const llvm::StringRef symbol = definedSymbol(&op); !symbol.empty())
      definitions[symbol] = &op;
    all[&op] = own;
  }
  return all;
}

// Writes one loop at the Builder's place.
class PassWriter {
 public:
  // `whole` has the values on rows that earlier loops have put together.
  PassWriter(Pass& pass, const Standings& standings, mlir::IRMapping& whole, const Size& batch,
             int number)
      : b_(pass.b),
        body_(pass.body()),
        standings_(standings),
        whole_(whole),
        name_("micro" + std::to_string(number)),
        loop_(b_, name_, localRows(batch), pass.recipe.microBatch) {
    rows_[localRows(batch).asSymbol()] = {loop_.offset(), loop_.count()};
  }

  LoopOp write(llvm::ArrayRef<Operation*> ops, const llvm::SetVector<Value>& wanted) {
    llvm::DenseSet<Operation*> needed;
    for (const Value value : wanted) needed.insert(value.getDefiningOp());
    for (Operation* op : llvm::reverse(ops)) {
      if (!needed.contains(op)) continue;
      for (const Value operand : inputsOf(op)) {
        if (isComputedHere(operand)) needed.insert(operand.getDefiningOp());
      }
    }
    llvm::SmallVector<std::pair<Value, size_t>> totals;
    for (Operation* op : ops) {
      if (!needed.contains(op)) continue;
      b_.setLocation(op->getLoc());
      repeat(op);
      for (const Value result : op->getResults()) {
        if (wanted.contains(result)) totals.emplace_back(result, accumulate(result));
      }
    }
    LoopOp loop = loop_.finish();
    for (const auto& [value, number] : totals) {
      const TensorType type = typeOf(value);
      whole_.map(value,
                 fromLocal(cast(b_(loop.getResult(number)), type.getElement()), type).value());
    }
    return loop;
  }

 private:
  struct Rows {
    Size offset, count;
  };

  bool isComputedHere(Value value) const {
    return isOnRows(standings_, value) && !value.getDefiningOp<InputOp>() &&
           !(isRows(placementOf(value)) && whole_.contains(value));
  }

  // Which of this rank's rows the round has. Rows that a mask picked follow the mask's own.
  Rows rowsOf(const Placement& placement) {
    const std::string key = placement.local().asSymbol().str();
    if (const auto known = rows_.find(key); known != rows_.end()) return known->second;
    const llvm::StringRef count = placement.rows.asSymbol();
    const Value mask = llvm::find_if(body_, [&](Operation& op) {
                         return definedSymbol(&op) == count;
                       })->getOperand(0);
    const Placement outer = placementOf(mask);
    const Rows around = rowsOf(outer);
    const Tensor ones = cast(toLocal(b_(mask)), b_.getI64Type());
    auto picked = [&](const Size& start, const Size& rows, llvm::StringRef suffix) {
      const Tensor part = slice(ones, 0, start * outer.run, rows * outer.run);
      return readSize(sum(part, 0), (name_ + "." + count + suffix).str(), part.dim(0));
    };
    return rows_[key] = {picked(0, around.offset, ".first"),
                         picked(around.offset, around.count, ".rows")};
  }

  Value inside(Value value) {
    if (!inside_.contains(value) && isOnRows(standings_, value)) {
      const Placement p = placementOf(value);
      const Rows rows = rowsOf(p);
      inside_.map(value, takeRows(toLocal(b_(whole_.lookupOrDefault(value))), typeOf(value),
                                  p.local(), rows.offset, rows.count)
                             .value());
    }
    return inside_.lookupOrDefault(value);
  }

  void repeat(Operation* op) {
    for (const Value input : inputsOf(op)) inside(input);
    // Before the op, since finding them may define sizes that it mentions.
    for (Operation* each : withInnerOps(op))
      llvm::for_each(each->getResults(), [&](Value x) { rowsIn(x); });
    auto narrow = [&](Value x) { x.setType(typeOf(x).with(withRows(typeOf(x), rowsIn(x).count))); };
    Operation* made = b_.clone(*op, inside_);
    const mlir::OpBuilder::InsertionGuard guard(b_);
    for (Operation* each : withInnerOps(made)) {
      for (mlir::Block* body : bodiesOf(each)) llvm::for_each(body->getArguments(), narrow);
      auto shard = llvm::dyn_cast<ReshardOp>(each);
      if (!shard) {
        llvm::for_each(each->getResults(), narrow);
        continue;
      }
      const Placement p = placementOf(shard);
      const Rows rows = rowsIn(shard);
      b_.setInsertionPoint(shard);
      const Tensor part = takeRows(b_(shard.getOperand()), shard.getType(), p.rows,
                                   p.first() + rows.offset, rows.count);
      if (each == made) inside_.map(op->getResult(0), part.value());
      replace(shard, part);
    }
  }

  Rows rowsIn(Value x) { return placementOf(x).isSplit() ? rowsOf(placementOf(x)) : Rows(); }

  size_t accumulate(Value value) {
    const Placement p = placementOf(value);
    const Tensor term = b_(inside_.lookup(value));
    if (p.isPartial()) return loop_.accumulate(term, p.reduction);
    expect(p.isSplit(), "this differs from one micro-batch to the next, yet belongs to no row");
    const Rows rows = rowsOf(p);
    return loop_.accumulate(putRows(term, typeOf(value), p.local(), rows.offset, rows.count),
                            Reduction::Sum);
  }

  Builder& b_;
  mlir::Block& body_;
  const Standings& standings_;
  mlir::IRMapping& whole_;
  const std::string name_;
  LoopBuilder loop_;
  llvm::StringMap<Rows> rows_;  // by the symbol for how many this rank has
  mlir::IRMapping inside_;
};

// The op from which on micro-batches cannot give the whole batch's result, or null.
Operation* findObstacle(Pass& pass, const Standings& standings) {
  for (Operation& op : pass.body()) {
    if (Operation* meeting = findMeetingOfRows(&op)) return meeting;
  }
  for (Operation& op : pass.body()) {
    if (standings.at(&op).pass > kMostPasses) return standings.at(&op).cause;
  }
  return nullptr;
}

// What no loop needs, such as the update, waits until after the last.
void postpone(mlir::Block& body, LoopOp last) {
  llvm::DenseSet<Operation*> late;
  for (Operation* op = last->getNextNode(); op; op = op->getNextNode()) late.insert(op);
  for (const auto ops = llvm::to_vector(llvm::make_pointer_range(body));
       Operation* op : llvm::reverse(ops)) {
    const bool movable =
        !late.contains(op) && (mlir::isMemoryEffectFree(op) || llvm::isa<UpdateOp, KeepOp>(op));
    if (!movable ||
        !llvm::all_of(op->getUsers(), [&](Operation* user) { return late.contains(user); }))
      continue;
    op->moveAfter(last);
    late.insert(op);
  }
}

}  // namespace

void microBatch(Pass& pass) {
  if (pass.recipe.microBatch == 0 || pass.recipe.separatesMicroBatches()) return;
  pass.refuseLoops("--micro-batch");
  const Standings standings = survey(pass);
  if (Operation* obstacle = findObstacle(pass, standings)) {
    if (pass.recipe.mesh.pipeline == 0) refuse(pass, obstacle);
    constexpr llvm::StringLiteral kWhole =
        "from here on each row depends on all the others, so the stages take the whole batch, one "
        "after another";
    mlir::emitWarning(obstacle->getLoc(), kWhole);
    pass.b.moveBefore(obstacle);
    return addNote(pass.b, kWhole);
  }
  const std::vector<Operation*> ops = ownOps(pass.body());
  Size batch;
  for (InputOp input : pass.body().getOps<InputOp>()) {
    if (placementOf(input).isSplit()) batch = placementOf(input).rows;
  }

  mlir::IRMapping whole;
  LoopOp last;
  pass.b.setInsertionPointToEnd(&pass.body());
  for (int number = 0;; ++number) {
    llvm::SetVector<Value> wanted;
    for (Operation* op : ops) {
      const Standing& standing = standings.at(op);
      if (standing.exit && standing.pass == number + 1) wanted.insert(op->getOperand(0));
      if (standing.pass != number) continue;
      op->moveBefore(&pass.body(), pass.body().end());
      if (standing.exit) op->setOperand(0, whole.lookup(op->getOperand(0)));
    }
    if (wanted.empty()) break;
    last = PassWriter(pass, standings, whole, batch, number).write(ops, wanted);
  }
  // Outputs keep their order.
  for (Operation* op : ops) {
    if (llvm::isa<OutputOp>(op)) op->moveBefore(&pass.body(), pass.body().end());
  }
  removeDeadOps(pass.body());
  if (last) postpone(pass.body(), last);
}

}  // namespace lockstep
