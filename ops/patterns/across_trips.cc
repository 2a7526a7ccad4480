#include "ops/patterns/across_trips.h"

#include "llvm/ADT/TypeSwitch.h"
#include "mlir/IR/IRMapping.h"
#include "ops/contraction_ops.h"
#include "ops/contractions.h"
#include "ops/core/addressing.h"
#include "ops/core/blocks.h"
#include "ops/generators.h"
#include "ops/indexing.h"
#include "ops/indexing_ops.h"
#include "ops/padding_ops.h"
#include "ops/pointwise.h"
#include "ops/pointwise_ops.h"
#include "ops/reduction_ops.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"
#include "ops/views.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

Axes afterFirst(llvm::ArrayRef<int64_t> axes) {
  return llvm::map_to_vector<4>(axes, [](int64_t axis) { return axis + 1; });
}

// Builds, outside a scan, the stacks of values in its body.
class Stacker {
 public:
  Stacker(Builder& b, Control& loop) : b_(b), loop_(loop) {}

  bool invariant(Value value) const { return isInvariant(value, loop_.op()); }

  bool isSlice(Value value) const {
    auto argument = llvm::dyn_cast<mlir::BlockArgument>(value);
    return argument && argument.getOwner() == &loop_.body() &&
           argument.getArgNumber() >= loop_.carries();
  }

  // Whether the stack of the op's result can be built from those of its operands.
  bool canRepeat(Operation* op) const {
    if (usesInnerSizes(op, loop_.op())) return false;
    if (auto product = llvm::dyn_cast<MatMulOp>(op))
      return product.getType().rank() == 2 && !product.getBias() && invariant(product.getRhs());
    if (auto pick = llvm::dyn_cast<GatherOp>(op))
      return pick.getAxis() == 0 && invariant(pick.getOperand());
    return llvm::isa<AxisWise, TransposeOp, ReshapeOp, BroadcastOp, SliceOp, DetachOp, ReduceOp>(
        op);
  }

  // Has the scan stack these values. This replaces the scan, so it comes once, before `stackOf`.
  void collect(llvm::ArrayRef<Value> values) {
    llvm::SmallVector<Tensor> missing;
    for (Value value : values) {
      while (!invariant(value) && value.getDefiningOp<View>() && canRepeat(value.getDefiningOp()))
        value = value.getDefiningOp()->getOperand(0);
      if (!invariant(value) && !isSlice(value)) missing.push_back(b_(value));
    }
    for (auto [slice, stack] : llvm::zip(missing, loop_.stacksOf(missing)))
      stacks_[slice.value()] = stack;
  }

  Tensor stackOf(Value value) {
    if (const Tensor known = stacks_.lookup(value)) return known;
    if (isSlice(value))
      return b_(loop_.op()->getOperand(llvm::cast<mlir::BlockArgument>(value).getArgNumber()));
    const Tensor made =
        invariant(value) ? broadcast(outside(value), shapeOf(value), 0) : repeat(producerOf(value));
    return stacks_[value] = made;
  }

 private:
  Tensor outside(Value value) { return b_(outsideOf(b_, value, loop_.op())); }

  Shape shapeOf(Value slice) const {
    Shape shape = {llvm::cast<ScanOp>(loop_.op()).getLength()};
    llvm::append_range(shape, typeOf(slice).getShape());
    return shape;
  }

  Tensor repeat(Operation* op) {
    llvm::SmallVector<Tensor> x;
    for (mlir::OpOperand& operand : op->getOpOperands()) {
      const bool table =
          operand.getOperandNumber() == 0 ? llvm::isa<GatherOp>(op) : llvm::isa<MatMulOp>(op);
      x.push_back(table ? outside(operand.get()) : stackOf(operand.get()));
    }
    b_.setLocation(op->getLoc());
    const Shape shape = shapeOf(op->getResult(0));
    return llvm::TypeSwitch<Operation*, Tensor>(op)
        .Case([&](MatMulOp) { return matmul(x[0], x[1]); })
        .Case([&](GatherOp) { return gather(x[0], x[1], 0); })
        .Case([&](ReshapeOp) { return reshape(x[0], shape); })
        .Case([&](DetachOp) { return detach(x[0]); })
        .Case([&](BroadcastOp view) { return broadcast(x[0], shape, afterFirst(view.getAxes())); })
        .Case(
            [&](ReduceOp sum) { return reduce(x[0], sum.reduction(), afterFirst(sum.getAxes())); })
        .Case([&](SliceOp view) {
          const int64_t axis = view.getAxis() + 1;
          return slice(x[0], axis, view.getStart(), shape[axis], view.getStep());
        })
        .Case([&](TransposeOp view) {
          Axes order = afterFirst(view.getOrder());
          order.insert(order.begin(), 0);
          return transpose(x[0], order);
        })
        .Default([&](Operation*) {
          auto made = llvm::cast<AxisWise>(b_.clone(*op));
          made->setOperands(llvm::map_to_vector(x, std::mem_fn(&Tensor::value)));
          made.renumberAxes(afterFirst(ShardingRule::sequence(std::ssize(shape) - 1)));
          made->getResult(0).setType(typeOf(op->getResult(0)).with(shape));
          return b_(made->getResult(0));
        });
  }

  Builder& b_;
  Control& loop_;
  llvm::DenseMap<Value, Tensor> stacks_;
};

// Divides a term into what must still be added up trip by trip, and the total of the rest.
class SumSinker {
 public:
  SumSinker(Builder& b, Control& loop) : b_(b), loop_(loop) {}

  struct Halves {
    Tensor inside, outside;
  };

  Halves split(Value term) {
    Operation* op = term.getDefiningOp();
    if (!op || op->getBlock() != &loop_.body() || !term.hasOneUse() ||
        llvm::any_of(op->getOperands(), [&](Value x) { return usesInner(x); }))
      return {b_(term)};
    if (llvm::isa<AddOp>(op)) {
      const Halves lhs = split(op->getOperand(0));
      const Halves rhs = split(op->getOperand(1));
      if (!lhs.outside && !rhs.outside) return {b_(term)};
      b_.moveBefore(op);
      const Tensor inside = plus(lhs.inside, rhs.inside);
      moveOutside(op);
      return {inside, plus(lhs.outside, rhs.outside)};
    }
    if (llvm::isa<TransposeOp, ReshapeOp, CastOp, PadOp, NegOp>(op) &&
        isFloat(typeOf(op->getOperand(0)).getElement())) {
      const Halves operand = split(op->getOperand(0));
      if (!operand.outside) return {b_(term)};
      b_.moveBefore(op);
      const Tensor inside = reapplied(op, operand.inside);
      moveOutside(op);
      return {inside, reapplied(op, operand.outside)};
    }
    const Tensor total = totalOf(op);
    return total ? Halves{{}, total} : Halves{b_(term)};
  }

  // Each total comes after those before it, and before the first user of the scan.
  void moveOutside(Operation* like) {
    b_.setInsertionPoint(loop_.op()->getBlock(), after_);
    b_.setLocation(like->getLoc());
  }

 private:
  bool usesInner(Value x) const {
    return x.getDefiningOp() && x.getParentBlock() == &loop_.body() &&
           usesInnerSizes(x.getDefiningOp(), loop_.op());
  }

  static Tensor plus(const Tensor& x, const Tensor& y) { return x && y ? x + y : x ? x : y; }

  Tensor reapplied(Operation* op, const Tensor& x) {
    return x ? b_(viewOn(b_, op, x.value())) : Tensor();
  }

  // [trips, batch..., k, n] as [batch..., trips * k, n].
  static Tensor rowsOfAllTrips(const Tensor& stack) {
    return flatten(moveAxis(stack, 0, -3), -3, -2);
  }

  Tensor totalOf(Operation* op) {
    Stacker stacker(b_, loop_);
    auto stacksOf = [&](Value first, Value second) {
      stacker.collect({first, second});
      moveOutside(op);
      return std::pair{stacker.stackOf(first), stacker.stackOf(second)};
    };
    if (auto product = llvm::dyn_cast<MatMulOp>(op)) {
      const auto [lhs, rhs] = stacksOf(product.getLhs(), product.getRhs());
      return matmul(swapAxes(rowsOfAllTrips(swapAxes(lhs, -1, -2)), -1, -2), rowsOfAllTrips(rhs));
    }
    if (auto rows = llvm::dyn_cast<ScatterOp>(op); rows && rows.getKind() == "sum" &&
                                                   rows.getAxis() == 0 &&
                                                   constantValue(b_(rows.getBase())) == 0) {
      const auto [index, updates] = stacksOf(rows.getIndex(), rows.getUpdates());
      return scatter(constant(b_, rows.getType(), 0), index, updates, 0, 0, Reduction::Sum);
    }
    // A bias's gradient is not worth a stack of its own.
    if (auto columns = llvm::dyn_cast<ReduceOp>(op);
        columns && columns.reduction() == Reduction::Sum &&
        llvm::is_contained(loop_.yield()->getOperands().drop_front(loop_.carries()),
                           columns.getOperand())) {
      Axes axes = afterFirst(columns.getAxes());
      axes.push_back(0);
      return sum(stacksOf(columns.getOperand(), columns.getOperand()).first, axes);
    }
    return {};
  }

  Builder& b_;
  Control& loop_;
  const mlir::Block::iterator after_ = std::next(loop_.op()->getIterator());
};

// Whether the view only rearranges whole runs of the last axis.
bool keepsRows(Operation* op) {
  if (!llvm::isa_and_present<ReshapeOp, TransposeOp>(op)) return false;
  const TensorType from = typeOf(op->getOperand(0));
  const TensorType to = typeOf(op->getResult(0));
  if (from.rank() == 0 || to.rank() == 0) return false;
  auto turned = llvm::dyn_cast<TransposeOp>(op);
  return turned ? turned.getOrder().back() == to.rank() - 1
                : from.getShape().back() == to.getShape().back();
}

// Which row of a table each row of a matrix is.
class Picks {
 public:
  // Only the run knows whether there are more picks than rows. A larger table seldom has that many,
  // and a narrower one makes the product about as quick as moving its result.
  static bool suits(TensorType table) {
    constexpr int64_t kMostRows = 1024, kLeastWidth = 64;
    if (table.rank() != 2 || !table.getElement().isF32()) return false;
    const int64_t rows = table.dim(0).constant().value_or(0);
    return rows > 0 && rows <= kMostRows && table.dim(1).constant().value_or(0) >= kLeastWidth;
  }
  static bool mayRepeat(TensorType table, const Size& picks) {
    return suits(table) && picks.constant().value_or(INT64_MAX) >= 2 * *table.dim(0).constant();
  }

  // Each row of the table gets a slot, unless the picks are fewer: then each of those does. So no
  // product grows, whatever the batch's size.
  Picks(const Tensor& index, const Size& rows)
      : b_(index.builder()), count_(index.dim(0)), slots_(min(rows, count_)) {
    const Tensor many = lessEqual(sizeLike(index, rows), sizeLike(index, count_));
    const Tensor valid = lessEqual(0, index) & less(index, sizeLike(index, rows));
    slot_ = select(valid, select(many, index, iota(b_, count_)), -1);
    row_ = scatter(constant(b_, index.type().with(Shape{slots_}), -1), slot_, index, 0, 0, {});
  }

  // A row that nothing picks stays out of it, since it may hold a NaN.
  Tensor read(const Tensor& table) const { return gather(table, row_, 0); }
  Tensor addTo(const Tensor& table, const Tensor& bySlot) const {
    return scatter(table, row_, bySlot, 0, 0, Reduction::Sum);
  }

  Tensor spread(const Tensor& bySlot) const { return gather(bySlot, slot_, 0); }
  // A scatter adds one term after another, so long sums are taken in runs.
  Tensor total(const Tensor& byPick) const {
    constexpr int64_t kRun = 4096;
    const Size runs = ceilDiv(count_, kRun);
    const Tensor first = iota(b_, count_) / kRun * sizeLike(slot_, slots_);
    const Tensor zeros = constant(b_, byPick.type().with(Shape{runs * slots_, byPick.dim(1)}), 0);
    const Tensor sums =
        scatter(zeros, select(less(slot_, 0), -1, first + slot_), byPick, 0, 0, Reduction::Sum);
    return sum(reshape(sums, {runs, slots_, byPick.dim(1)}), 0);
  }

 private:
  Builder& b_;
  Size count_, slots_;
  Tensor slot_;  // of each pick, or -1
  Tensor row_;   // in each slot, or -1
};

bool isPlain(MatMulOp op) { return op && op.getType().rank() == 2 && !op.getRelu(); }

// The table and the index of which `x` is made. The index has x's axes but the last.
std::optional<std::pair<Tensor, Tensor>> pickedRows(const Tensor& x) {
  Builder& b = x.builder();
  Operation* op = x.value().getDefiningOp();
  if (auto pick = llvm::dyn_cast_if_present<GatherOp>(op)) {
    if (pick.getAxis() != 0 ||
        !Picks::mayRepeat(typeOf(pick.getOperand()), typeOf(pick.getIndex()).elements()))
      return std::nullopt;
    return std::pair(b(pick.getOperand()), b(pick.getIndex()));
  }
  auto picked = keepsRows(op) ? pickedRows(b(op->getOperand(0))) : std::nullopt;
  if (!picked) return std::nullopt;
  auto turned = llvm::dyn_cast<TransposeOp>(op);
  picked->second = turned ? transpose(picked->second, turned.getOrder().drop_back())
                          : reshape(picked->second, x.shape().drop_back());
  return picked;
}

Tensor productOfPicks(Builder& b, MatMulOp op) {
  const auto picked = pickedRows(b(op.getLhs()));
  if (!picked) return {};
  const auto& [table, index] = *picked;
  const Picks picks(index, table.dim(0));
  const Tensor result = picks.spread(matmul(picks.read(table), b(op.getRhs())));
  return op.getBias() ? result + broadcastTo(b(op.getBias()), result.shape()) : result;
}

// The gradient of the weight, which is transposed unless the picks are on the right.
Tensor productOverPicks(Builder& b, MatMulOp op) {
  if (op.getBias()) return {};
  const Tensor right = b(op.getRhs());
  auto turned = op.getLhs().getDefiningOp<TransposeOp>();
  if (!turned || turned.getOrder().front() == 0) return {};
  const auto onRight = pickedRows(right);
  const auto picked = onRight ? onRight : pickedRows(b(turned.getOperand()));
  if (!picked) return {};
  const auto& [table, index] = *picked;
  const Picks picks(index, table.dim(0));
  return onRight ? matmul(swapAxes(picks.total(b(turned.getOperand())), 0, 1), picks.read(table))
                 : matmul(swapAxes(picks.read(table), 0, 1), picks.total(right));
}

// Whether `x` is a sum of products, which nothing else needs.
bool isOnlyProducts(Value x) {
  Operation* op = x.getDefiningOp();
  if (!op || !x.hasOneUse()) return false;
  if (llvm::isa<AddOp>(op) || keepsRows(op)) return llvm::all_of(op->getOperands(), isOnlyProducts);
  auto product = llvm::dyn_cast<MatMulOp>(op);
  return isPlain(product) && !product.getBias();
}

// Adds the rows of such a sum to those of the table that `index` names.
Tensor addProducts(const Tensor& table, const Tensor& index, Value x) {
  Builder& b = table.builder();
  Operation* op = x.getDefiningOp();
  const Value first = op->getOperand(0);
  if (llvm::isa<AddOp>(op))
    return addProducts(addProducts(table, index, first), index, op->getOperand(1));
  if (auto turned = llvm::dyn_cast<TransposeOp>(op))
    return addProducts(table, transpose(index, inverse(turned.getOrder().drop_back())), first);
  if (llvm::isa<ReshapeOp>(op))
    return addProducts(table, reshape(index, typeOf(first).getShape().drop_back()), first);
  const Picks picks(index, table.dim(0));
  return picks.addTo(table, matmul(picks.total(b(first)), b(op->getOperand(1))));
}

}  // namespace

Tensor withoutRepeatedRows(Builder& b, Operation* op) {
  if (auto product = llvm::dyn_cast<MatMulOp>(op); isPlain(product)) {
    const Tensor result = productOfPicks(b, product);
    return result ? result : productOverPicks(b, product);
  }
  auto rows = llvm::dyn_cast<ScatterOp>(op);
  if (!rows || rows.getKind() != "sum" || rows.getAxis() != 0 ||
      !Picks::mayRepeat(rows.getType(), typeOf(rows.getIndex()).elements()) ||
      !isOnlyProducts(rows.getUpdates()))
    return {};
  return addProducts(b(rows.getBase()), b(rows.getIndex()), rows.getUpdates());
}

void hoistProducts(Builder& b, Control& loop) {
  Stacker stacker(b, loop);
  llvm::DenseSet<Value> early;
  auto isEarly = [&](Value x) {
    return early.contains(x) || stacker.isSlice(x) || stacker.invariant(x);
  };
  for (Operation& op : loop.body()) {
    if (!stacker.canRepeat(&op) || !llvm::all_of(op.getOperands(), isEarly)) continue;
    early.insert(op.getResult(0));
    if (!llvm::isa<MatMulOp>(op)) continue;
    b.moveBefore(loop.op());
    op.getResult(0).replaceAllUsesWith(loop.sliceOf(stacker.stackOf(op.getResult(0))).value());
  }
}

void sinkProducts(Builder& b, Control& loop) {
  Stacker stacker(b, loop);
  llvm::DenseSet<Operation*> late;
  for (Operation& op : llvm::reverse(loop.body())) {
    auto isLate = [&](mlir::OpOperand& use) {
      return use.getOwner() == loop.yield() ? use.getOperandNumber() >= loop.carries()
                                            : late.contains(use.getOwner());
    };
    if (!op.use_empty() && stacker.canRepeat(&op) && llvm::all_of(op.getUses(), isLate))
      late.insert(&op);
  }
  // Only the products move, and what follows them.
  llvm::DenseSet<Value> moved;
  llvm::SmallVector<Value> read;
  for (Operation& op : loop.body()) {
    auto isMoved = [&](Value x) { return moved.contains(x); };
    if (!late.contains(&op) ||
        !(llvm::isa<MatMulOp>(op) || llvm::any_of(op.getOperands(), isMoved)))
      continue;
    moved.insert(op.getResult(0));
    llvm::copy_if(op.getOperands(), std::back_inserter(read), std::not_fn(isMoved));
  }
  if (moved.empty()) return;
  const size_t results = loop.op()->getNumResults();
  stacker.collect(read);
  loop.leave();
  for (size_t i = loop.carries(); i < results; ++i) {
    if (const Value yielded = loop.yield()->getOperand(i); moved.contains(yielded))
      loop.result(i).value().replaceAllUsesWith(stacker.stackOf(yielded).value());
  }
}

void sinkSums(Builder& b, Control& loop) {
  for (size_t i = 0; i < loop.carries(); ++i) {
    const Tensor total = loop.argument(i);
    auto addition = loop.yield()->getOperand(i).getDefiningOp<AddOp>();
    if (!addition || addition.getLhs() != total.value() || !total.value().hasOneUse() ||
        !addition->hasOneUse())
      continue;
    SumSinker sinker(b, loop);
    const auto [inside, outside] = sinker.split(addition.getRhs());
    if (!outside) continue;
    b.moveBefore(addition);
    loop.setNext(total, inside ? total + inside : total);
    sinker.moveOutside(addition);
    const Value whole = (loop.result(i) + outside).value();
    loop.result(i).value().replaceAllUsesExcept(whole, whole.getDefiningOp());
  }
}

}  // namespace lockstep
