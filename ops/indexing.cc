#include "ops/indexing.h"

#include "ops/collectives.h"
#include "ops/core/scalars.h"
#include "ops/generators.h"
#include "ops/indexing_ops.h"
#include "ops/pointwise.h"
#include "ops/program.h"
#include "ops/reductions.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/indexing.cc.inc"

namespace lockstep {
namespace {

using Index = llvm::ArrayRef<Size>;

// The axes of a gather: its table is [b..., p..., n, q...], its index [b..., m...] and what is
// picked [b..., p..., m..., q...].
struct Picking {
  template <typename Op>
  explicit Picking(Op op)
      : batch(op.getBatch()), axis(op.getAxis()), picks(op.getIndex().getType().rank() - batch) {}

  // Of anything that has one item for each axis of the table.
  template <typename T>
  llvm::SmallVector<T, 4> picked(llvm::ArrayRef<T> table, llvm::ArrayRef<T> m) const {
    llvm::SmallVector<T, 4> items(table.take_front(axis));
    llvm::append_range(items, m);
    llvm::append_range(items, table.drop_front(axis + 1));
    return items;
  }
  // Of anything that has one item for each axis of what is picked.
  template <typename T>
  llvm::SmallVector<T, 4> table(llvm::ArrayRef<T> picked, const T& n) const {
    llvm::SmallVector<T, 4> items(picked.take_front(axis));
    items.push_back(n);
    llvm::append_range(items, picked.drop_front(axis + picks));
    return items;
  }
  template <typename T>
  llvm::SmallVector<T, 4> index(llvm::ArrayRef<T> picked) const {
    llvm::SmallVector<T, 4> items(picked.take_front(batch));
    llvm::append_range(items, picked.slice(axis, picks));
    return items;
  }

  Shape inferPicked(ShapeInference& s) const {
    const Index whole = s.operand(0).getShape();
    const Index indices = s.operand(1).getShape();
    s.expectAxis(axis, std::ssize(whole));
    expect(batch >= 0 && batch <= axis && picks >= 0, "the batch axes must come before `axis`");
    expect(s.operand(1).getElement().isInteger(64), "indices must be int64");
    s.same(whole.take_front(batch), indices.take_front(batch), [&] {
      return str(whole) + " and its indices " + str(indices) + " must agree on the other axes";
    });
    return picked(whole, indices.drop_front(batch));
  }

  int64_t batch, axis, picks;
};

// A rank that has a share of the table's rows finds all other indices out of range.
ShardingRule::Limit tableLimit(int64_t factor, const Size& rows) {
  return {factor, ShardingRule::Limit::Kind::Grouped, rows};
}

Tensor countFromShare(Builder& b, mlir::Operation* op, int64_t axis, PlacedTypes placed) {
  const Placement table = placed(op->getOperand(0)).getPlacement();
  if (table.isSplit() && table.axis == axis) {
    const Tensor index = b(op->getOperand(1));
    op->setOperand(1, (index - sizeLike(index, table.first() * table.run)).value());
  }
  return {};
}

void expectMask(TensorType mask) {
  expect(mask.rank() == 1 && isBool(mask.getElement()), "a mask must be a vector of booleans");
}

// For each true element, how many come before it; -1 for the others.
Tensor placesAmongTrue(const Tensor& mask) {
  return select(mask, cumulate(cast(mask, mask.builder().getI64Type()), Reduction::Sum, 0), 0) - 1;
}

ShardingRule maskRule(int64_t rank, bool compressing) {
  ShardingRule rule = ShardingRule::alike(1, rank);
  (compressing ? rule.results[0] : rule.operands[0])[0] = ShardingRule::kPicked;
  rule.operands.push_back({0});
  rule.mask = 1;
  return rule;
}

}  // namespace

void addIndexingOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/indexing.cc.inc"
      >();
}

// --------------------------------------------------------------------------------------- gather

void GatherOp::inferShapes(ShapeInference& s) {
  s.result(s.operand().getElement(), Picking(*this).inferPicked(s));
}

Tensor GatherOp::gradient(Builder& b, unsigned, Tensor g) {
  const Tensor x = b(getOperand());
  const Tensor index = b(getIndex());
  if (Picking(*this).picks > 0) {
    return scatter(fullLike(x, 0), index, g, getAxis(), getBatch(), Reduction::Sum);
  }
  // One pick a row, as in a loss or a pool: a comparison, which fuses where a scatter cannot.
  const Axes others = llvm::to_vector_of<int64_t, 4>(llvm::seq(getBatch(), x.rank()));
  return select(equal(iota(b, x.shape(), getAxis()), broadcast(index, x.shape(), others)),
                broadcast(g, x.shape(), getAxis()), 0);
}

ShardingRule GatherOp::shardingRule() {
  const Picking picking(*this);
  const Axes picked = ShardingRule::sequence(getType().rank());
  const int64_t rows = std::ssize(picked);
  return {.operands = {picking.table<int64_t>(picked, rows), picking.index<int64_t>(picked)},
          .results = {picked},
          .linearIn = {{0}},
          .limits = {tableLimit(rows, getOperand().getType().dim(getAxis()))}};
}

Tensor GatherOp::divide(Builder& b, PlacedTypes placed) {
  return countFromShare(b, *this, getAxis(), placed);
}

int64_t GatherOp::readsPerElement() { return 2; }

mlir::Value GatherOp::emitElement(Emitter& e, Index index) {
  const Picking picking(*this);
  const Size n = e.sizeOf(e.element(getIndex(), picking.index(index)));
  return e.elementOrZero(getOperand(), picking.table(index, n),
                         inRange(n, getOperand().getType().dim(getAxis())));
}

Tensor gather(const Tensor& x, const Tensor& index, int64_t axis, int64_t batch) {
  return x.builder().apply<GatherOp>({x, index}, {{"axis", x.axis(axis)}, {"batch", batch}});
}

Tensor gatherAlong(const Tensor& x, const Tensor& index, int64_t axis) {
  expect(index.rank() == x.rank(), "the indices must have the rank of the tensor");
  const Tensor table = moveAxis(x, axis, -1);
  const Tensor picks = moveAxis(index, axis, -1);
  if (index.dim(axis) == 1)
    return unsqueeze(gather(table, squeeze(picks, -1), -1, x.rank() - 1), x.axis(axis));
  return moveAxis(gather(table, picks, -1, x.rank() - 1), -1, axis);
}

// -------------------------------------------------------------------------------------- scatter

void ScatterOp::inferShapes(ShapeInference& s) {
  s.expectSameElements(0, 2);
  const Shape picked = Picking(*this).inferPicked(s);
  s.same(picked, s.operand(2).getShape(), [&] {
    return "the updates " + str(s.operand(2).getShape()) + " must have the shape " + str(picked);
  });
  s.result(s.operand());
}

Tensor ScatterOp::gradient(Builder& b, unsigned operand, Tensor g) {
  const Tensor base = b(getBase());
  const Tensor index = b(getIndex());
  const Tensor updates = b(getUpdates());
  auto pick = [&](const Tensor& x) { return gather(x, index, getAxis(), getBatch()); };
  auto put = [&](const Tensor& into, const Tensor& what, std::optional<Reduction> reduction) {
    return scatter(into, index, what, getAxis(), getBatch(), reduction);
  };
  const std::optional<Reduction> reduction = parseReduction(getKind().value_or(""));
  if (!reduction) return operand == 0 ? put(g, fullLike(updates, 0), std::nullopt) : pick(g);
  if (reduction == Reduction::Sum) return operand == 0 ? g : pick(g);

  // The others follow the gradient of ls.reduce, over each place's base and updates together.
  auto at = [&](const Tensor& x) { return operand == 0 ? x : pick(x); };
  auto count = [&](const Tensor& ofBase, const Tensor& ofUpdates) {
    return put(cast(ofBase, g.element()), cast(ofUpdates, g.element()), Reduction::Sum);
  };
  const Tensor x = operand == 0 ? base : updates;
  if (reduction != Reduction::Product) {
    const Tensor r = b(getResult());
    return select(equal(x, at(r)), at(g / count(equal(base, r), equal(updates, pick(r)))), 0);
  }
  auto nonzero = [](const Tensor& y) { return select(equal(y, 0), 1, y); };
  return select(equal(at(count(equal(base, 0), equal(updates, 0))), cast(equal(x, 0), g.element())),
                at(g * put(nonzero(base), nonzero(updates), reduction)) / nonzero(x), 0);
}

// Ranks may each scatter their own updates if the results can then be added up.
ShardingRule ScatterOp::shardingRule() {
  const Picking picking(*this);
  Axes picked = ShardingRule::sequence(getUpdates().getType().rank());
  Builder b(getContext());
  if (getKind() != nameOf(Reduction::Sum) || constantValue(b(getBase())) != 0) {
    std::fill_n(picked.begin() + picking.axis, picking.picks, ShardingRule::kWhole);
  }
  const int64_t rows = std::ssize(picked);
  const Axes table = picking.table<int64_t>(picked, rows);
  ShardingRule rule{.operands = {table, picking.index<int64_t>(picked), picked},
                    .results = {table},
                    .limits = {tableLimit(rows, getType().dim(getAxis()))}};
  if (getKind().value_or("sum") == "sum") rule.linearIn = {{0, 2}};
  return rule;
}

Tensor ScatterOp::divide(Builder& b, PlacedTypes placed) {
  return countFromShare(b, *this, getAxis(), placed);
}

void ScatterOp::emitKernel(Emitter& e) {
  const Picking picking(*this);
  Shape others(getType().getShape());
  others.erase(others.begin() + getAxis());
  Shape line = e.parallel(others);
  line.insert(line.begin() + getAxis(), 0);
  e.inOrder(
      getIndex().getType().getShape().drop_front(getBatch()), {}, [&](Index m, mlir::ValueRange) {
        const Shape picked = picking.picked<Size>(line, m);
        const Size n = e.sizeOf(e.element(getIndex(), picking.index<Size>(picked)));
        const Shape place = picking.table<Size>(picked, n);
        const Condition valid = inRange(n, getType().dim(getAxis()));
        mlir::Value value = e.element(getUpdates(), picked);
        if (const std::optional<Reduction> reduction = parseReduction(getKind().value_or(""))) {
          value = Scalars(e.builder(), e.location(), getType().getElement())
                      .combine(*reduction, e.loadResult(place, valid), value);
        }
        e.storeResult(place, valid, value);
        return Emitter::Values();
      });
}

void ScatterRunsOp::inferShapes(ShapeInference& s) {
  s.expectSameElements(0, 4);
  const Picking picking(*this);
  auto reason = [] {
    return "the updates, and the counts and the order of their runs, must match";
  };
  s.same(picking.inferPicked(s), s.operand(4).getShape(), reason);
  expect(picking.picks == 1 && s.operand(2) == s.operand(1) && s.operand(3) == s.operand(1),
         reason());
  s.result(s.operand());
}

void ScatterRunsOp::emitKernel(Emitter& e) {
  const Picking picking(*this);
  const Shape first = e.parallel(getUpdates().getType().getShape());
  const Shape start = picking.index<Size>(first);
  const Size n = e.sizeOf(e.element(getIndex(), start));
  const Size count =
      e.sizeOf(e.elementOrZero(getCounts(), start, inRange(n, getType().dim(getAxis()))));
  const Shape place = picking.table<Size>(first, n);
  e.inOrder(count, e.loadResult(place, less(0, count)), [&](Index step, mlir::ValueRange before) {
    Shape member = start;
    member.back() += step[0];
    Shape update = first;
    update[getAxis()] = e.sizeOf(e.element(getOrder(), member));
    mlir::Value value = e.element(getUpdates(), update);
    if (const std::optional<Reduction> reduction = parseReduction(getKind().value_or(""))) {
      value = Scalars(e.builder(), e.location(), getType().getElement())
                  .combine(*reduction, before[0], value);
    }
    e.storeResult(place, equal(step[0] + 1, count), value);
    return Emitter::Values{value};
  });
}

Tensor scatter(const Tensor& base, const Tensor& index, const Tensor& updates, int64_t axis,
               int64_t batch, std::optional<Reduction> reduction) {
  Builder& b = base.builder();
  // Into zeros, so that the updates can stay on their ranks.
  if (reduction == Reduction::Sum && constantValue(base) != 0) {
    return base + scatter(fullLike(base, 0), index, updates, axis, batch, reduction);
  }
  const mlir::Attribute kind = reduction ? b.getStringAttr(nameOf(*reduction)) : nullptr;
  return b.apply<ScatterOp>({base, index, updates},
                            {{"axis", base.axis(axis)}, {"batch", batch}, {"kind", kind}});
}

Tensor scatterAlong(const Tensor& base, const Tensor& index, const Tensor& updates, int64_t axis,
                    std::optional<Reduction> reduction) {
  expect(index.rank() == base.rank() && updates.rank() == base.rank(),
         "the indices and the updates must have the rank of the tensor");
  return moveAxis(scatter(moveAxis(base, axis, -1), moveAxis(index, axis, -1),
                          moveAxis(updates, axis, -1), -1, base.rank() - 1, reduction),
                  -1, axis);
}

// ------------------------------------------------------------------------ count, compress, spread

void CountOp::inferShapes(ShapeInference& s) { expectMask(s.operand()); }

ShardingRule CountOp::shardingRule() { return {.operands = {{0}}, .mask = 0}; }

// The picked elements are rows in their own right, split as the mask was. The count for each of the
// mask's rows is enough for every rank to work out its share.
llvm::SmallVector<Tensor> CountOp::partition(Builder& b, PlacedTypes placed) {
  const Tensor ones = cast(b(getMask()), b.getI64Type());
  const Placement p = placed(getMask()).getPlacement();
  if (!p.isSplit()) {
    readSize(sum(ones, 0), getSymbol(), ones.dim(0));
    return {};
  }
  const Tensor own = sum(reshape(ones, {localRows(p.rows), p.run}), 1);
  const Tensor all =
      gatherParts(own, own.type().with(Shape{p.rows}).with(Placement::split(0, p.rows)));
  const Tensor earlier = less(iota(b, p.rows), sizeLike(all, firstRow(p.rows)));
  const Tensor first = sum(select(earlier, all, 0), 0);
  const Tensor local = sum(own, 0);
  const Size picked = readSize(sum(all, 0), getSymbol(), placed(getMask()).dim(0));
  readSize(first, firstRow(picked).asSymbol(), firstRow(p.rows) * p.run);
  readSize(local, localRows(picked).asSymbol(), ones.dim(0));
  return {};
}

Size countTrue(const Tensor& mask, llvm::StringRef symbol) {
  mask.builder().make<CountOp>(mask.value(), {{"symbol", symbol}}, {});
  return Size::symbol(symbol);
}

void CompressOp::inferShapes(ShapeInference& s) {
  expectMask(s.operand(1));
  expect(s.operand().rank() > 0 && s.declared().rank() > 0, "a scalar has no rows to pick");
  Shape shape(s.operand().getShape());
  s.same(shape[0], s.operand(1).dim(0),
         [&] { return "the mask " + str(s.operand(1).getShape()) + " must match " + str(shape); });
  shape[0] = s.declared().dim(0);
  s.result(s.operand().getElement(), shape);
}

Tensor CompressOp::gradient(Builder& b, unsigned, Tensor g) { return spread(g, b(getMask())); }

ShardingRule CompressOp::shardingRule() { return maskRule(getType().rank(), true); }

llvm::SmallVector<Tensor> CompressOp::decompose(Builder& b) {
  const Tensor mask = b(getMask());
  const Tensor none = constant(b, TensorType::of(b.getI64Type(), getType().dim(0)), 0);
  const Tensor rows =
      scatter(none, placesAmongTrue(mask), iota(b, mask.shape()), 0, 0, std::nullopt);
  rows.value().getDefiningOp<ScatterOp>().setDistinct(true);
  return {gather(b(getOperand()), rows, 0)};
}

Tensor compress(const Tensor& x, const Tensor& mask, const Size& count) {
  return x.builder().apply<CompressOp>({x, mask}, {}, x.type().with(Shape{count}));
}

void SpreadOp::inferShapes(ShapeInference& s) {
  expectMask(s.operand(1));
  expect(s.operand().rank() > 0, "a scalar has no rows to spread");
  Shape shape(s.operand().getShape());
  shape[0] = s.operand(1).dim(0);
  s.result(s.operand().getElement(), shape);
}

Tensor SpreadOp::gradient(Builder& b, unsigned, Tensor g) {
  return compress(g, b(getMask()), getOperand().getType().dim(0));
}

ShardingRule SpreadOp::shardingRule() { return maskRule(getType().rank(), false); }

llvm::SmallVector<Tensor> SpreadOp::decompose(Builder& b) {
  return {gather(b(getOperand()), placesAmongTrue(b(getMask())), 0)};
}

Tensor spread(const Tensor& x, const Tensor& mask) {
  return x.builder().apply<SpreadOp>({x, mask});
}

}  // namespace lockstep
