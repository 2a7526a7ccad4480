#include "ops/views.h"

#include "ops/generators.h"
#include "ops/mesh.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"

#define GET_OP_CLASSES
#include "ops/views.cc.inc"

namespace lockstep {
namespace {

using Index = llvm::ArrayRef<Size>;

template <typename T>
llvm::SmallVector<T, 4> permuted(llvm::ArrayRef<T> items, llvm::ArrayRef<int64_t> order) {
  return llvm::map_to_vector<4>(order, [&](int64_t axis) { return items[axis]; });
}

template <typename T>
llvm::SmallVector<T, 4> without(llvm::ArrayRef<T> items, llvm::ArrayRef<int64_t> axes) {
  llvm::SmallVector<T, 4> rest;
  for (auto [axis, item] : llvm::enumerate(items)) {
    if (!llvm::is_contained(axes, axis)) rest.push_back(item);
  }
  return rest;
}

void expectPermutation(llvm::ArrayRef<int64_t> order, int64_t rank) {
  expect(std::ranges::is_permutation(order, ShardingRule::sequence(rank)),
         "the order must name each of the " + llvm::Twine(rank) + " axes once");
}

// For a view that leaves elements out: its gradient puts the others back in their places.
Tensor writeToPart(Differentiable view, const Tensor& base, const Tensor& written) {
  Builder& b = base.builder();
  const Tensor inside = view.gradient(b, 0, constant(b, written.type().with(b.getI1Type()), 1));
  return select(inside, view.gradient(b, 0, written), base);
}

ShardingRule linear(ShardingRule rule) {
  rule.linearIn = {{0}};
  return rule;
}

}  // namespace

void addViewOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/views.cc.inc"
      >();
}

// ------------------------------------------------------------------------------------ transpose

void TransposeOp::inferShapes(ShapeInference& s) {
  expectPermutation(getOrder(), s.operand().rank());
  s.result(s.operand().with(permuted(s.operand().getShape(), getOrder())));
}

Shape TransposeOp::sourceIndex(Index index) { return permuted(index, inverse(getOrder())); }

bool TransposeOp::permutesAxes() { return true; }
llvm::StringRef TransposeOp::torchName() { return "permute"; }

Tensor TransposeOp::writeBack(Builder&, Tensor, Tensor written) {
  return transpose(written, inverse(getOrder()));
}

Tensor TransposeOp::gradient(Builder& b, unsigned, Tensor g) { return writeBack(b, {}, g); }

ShardingRule TransposeOp::shardingRule() {
  return linear(
      {.operands = {ShardingRule::sequence(getType().rank())}, .results = {Axes(getOrder())}});
}

Tensor TransposeOp::simplify(Builder& b) {
  const Tensor x = b(getOperand());
  if (Tensor uniform = uniformAs(x, getType().getShape())) return uniform;
  if (auto inner = x.value().getDefiningOp<TransposeOp>()) {
    return transpose(b(inner.getOperand()), permuted(inner.getOrder(), getOrder()));
  }
  // Moving only axes of extent 1 is a reshape.
  Axes moved(getOrder());
  llvm::erase_if(moved, [&](int64_t axis) { return x.dim(axis) == 1; });
  return llvm::is_sorted(moved) ? reshape(x, getType().getShape()) : Tensor();
}

Axes inverse(llvm::ArrayRef<int64_t> order) {
  Axes result(order.size());
  for (auto [place, axis] : llvm::enumerate(order)) result[axis] = static_cast<int64_t>(place);
  return result;
}

Tensor transpose(const Tensor& x, llvm::ArrayRef<int64_t> order) {
  const Axes axes = llvm::map_to_vector<4>(order, [&](int64_t axis) { return x.axis(axis); });
  if (axes == ShardingRule::sequence(x.rank())) return x;
  return x.builder().apply<TransposeOp>({x}, {{"order", axes}});
}

Tensor swapAxes(const Tensor& x, int64_t a, int64_t b) {
  Axes order = ShardingRule::sequence(x.rank());
  std::swap(order[x.axis(a)], order[x.axis(b)]);
  return transpose(x, order);
}

Tensor moveAxis(const Tensor& x, int64_t from, int64_t to) {
  Axes order = without<int64_t>(ShardingRule::sequence(x.rank()), x.axis(from));
  order.insert(order.begin() + x.axis(to), x.axis(from));
  return transpose(x, order);
}

// -------------------------------------------------------------------------------------- reshape

void ReshapeOp::inferShapes(ShapeInference& s) {
  Shape shape(s.declared().getShape());
  const Size elements = s.operand().elements();
  auto* open = llvm::find_if(shape, [](const Size& size) { return size.isUnknown(); });
  if (open != shape.end()) {
    *open = 1;
    expect(!product(shape).isUnknown(), "only one extent of a reshape can be worked out");
    *open = floorDiv(elements, product(shape));
  }
  s.same(elements, product(shape), [&] {
    return str(s.operand().getShape()) + " must have as many elements as " + str(shape) +
           " to be reshaped";
  });
  s.result(s.operand().getElement(), shape);
}

// Axes that the two shapes share pass straight through, and groups between them are regrouped
// alone. That spares the index simplifier most of its work.
Shape ReshapeOp::sourceIndex(Index index) {
  Index from = typeOf(getOperand()).getShape();
  Index to = getType().getShape();
  Shape source;
  while (!from.empty()) {
    size_t taken = from.size();
    size_t given = to.size();
    for (size_t i = 1; i < from.size() && taken == from.size(); ++i) {
      for (size_t j = 0; j <= to.size(); ++j) {
        if (product(from.take_front(i)) == product(to.take_front(j)) &&
            product(from.drop_front(i)) == product(to.drop_front(j))) {
          std::tie(taken, given) = std::pair(i, j);
          break;
        }
      }
    }
    source.append(delinearize(linearize(index.take_front(given), to.take_front(given)),
                              from.take_front(taken)));
    from = from.drop_front(taken);
    to = to.drop_front(given);
    index = index.drop_front(given);
  }
  return source;
}

bool ReshapeOp::regroupsAxes() { return true; }

Tensor ReshapeOp::writeBack(Builder&, Tensor, Tensor written) {
  return reshape(written, typeOf(getOperand()).getShape());
}

Tensor ReshapeOp::gradient(Builder& b, unsigned, Tensor g) { return writeBack(b, {}, g); }

ShardingRule ReshapeOp::shardingRule() { return linear({.regroups = true}); }

Tensor ReshapeOp::simplify(Builder& b) {
  const Tensor x = b(getOperand());
  if (x.type() == getType()) return x;
  if (Tensor uniform = uniformAs(x, getType().getShape())) return uniform;
  auto inner = x.value().getDefiningOp<ReshapeOp>();
  return inner ? reshape(b(inner.getOperand()), getType().getShape()) : Tensor();
}

static Tensor makeReshape(const Tensor& x, Index shape, bool alias) {
  if (x.shape() == shape) return x;
  Builder& b = x.builder();
  return b.apply<ReshapeOp>({x}, {{"alias", b.flag(alias)}}, checkedType(x.element(), shape));
}

Tensor reshape(const Tensor& x, Index shape) { return makeReshape(x, shape, false); }
Tensor view(const Tensor& x, Index shape) { return makeReshape(x, shape, true); }

Tensor flatten(const Tensor& x, int64_t first, int64_t last) {
  first = x.axis(first);
  last = x.axis(last);
  expect(first <= last, "the first axis to flatten comes after the last");
  Shape shape(x.shape().take_front(first));
  shape.push_back(product(x.shape().slice(first, last - first + 1)));
  llvm::append_range(shape, x.shape().drop_front(last + 1));
  return reshape(x, shape);
}

Tensor unsqueeze(const Tensor& x, int64_t axis) {
  expect(axis >= -x.rank() - 1 && axis <= x.rank(),
         "there is no place for axis " + llvm::Twine(axis));
  Shape shape(x.shape());
  shape.insert(shape.begin() + (axis < 0 ? axis + x.rank() + 1 : axis), 1);
  return reshape(x, shape);
}

Tensor squeeze(const Tensor& x, int64_t axis) {
  return reshape(x, without(x.shape(), x.axis(axis)));
}

// ------------------------------------------------------------------------------------ broadcast

void BroadcastOp::inferShapes(ShapeInference& s) {
  Shape shape(s.declared().getShape());
  s.expectAxes(getAxes(), std::ssize(shape));
  const Shape kept = s.same(s.operand().getShape(), without<Size>(shape, getAxes()), [&] {
    return str(s.operand().getShape()) + " must broadcast to " + str(shape);
  });
  const Axes places = without<int64_t>(ShardingRule::sequence(std::ssize(shape)), getAxes());
  for (auto [place, size] : llvm::zip(places, kept)) {
    if (shape[place].isUnknown()) shape[place] = size;
  }
  s.result(s.operand().getElement(), shape);
}

Shape BroadcastOp::sourceIndex(Index index) { return without(index, getAxes()); }

bool BroadcastOp::addsAxes() { return true; }
llvm::StringRef BroadcastOp::torchName() { return "expand"; }

bool BroadcastOp::repeatsElements() {
  return llvm::any_of(getAxes(), [&](int64_t axis) { return getType().dim(axis) != 1; });
}

Tensor BroadcastOp::writeBack(Builder&, Tensor base, Tensor written) {
  return repeatsElements() ? Tensor() : reshape(written, base.shape());
}

// The axes are part of the op, so the sum is right even when they have extent 1 at run time.
Tensor BroadcastOp::gradient(Builder&, unsigned, Tensor g) { return sum(g, getAxes()); }

ShardingRule BroadcastOp::shardingRule() {
  const Axes all = ShardingRule::sequence(getType().rank());
  return linear({.operands = {without<int64_t>(all, getAxes())}, .results = {all}});
}

Tensor BroadcastOp::simplify(Builder& b) {
  const Tensor x = b(getOperand());
  const Index shape = getType().getShape();
  if (Tensor uniform = uniformAs(x, shape)) return uniform;
  if (!repeatsElements()) return reshape(x, shape);
  auto inner = x.value().getDefiningOp<BroadcastOp>();
  if (!inner) return {};
  const Axes all = ShardingRule::sequence(std::ssize(shape));
  const Axes kept = without<int64_t>(without<int64_t>(all, getAxes()), inner.getAxes());
  return broadcast(b(inner.getOperand()), shape, without<int64_t>(all, kept));
}

Tensor broadcast(const Tensor& x, Index shape, llvm::ArrayRef<int64_t> axes) {
  if (axes.empty() && x.shape() == shape) return x;
  return x.builder().apply<BroadcastOp>({x}, {{"axes", axes}}, checkedType(x.element(), shape));
}

Tensor broadcastTo(const Tensor& x, Index shape) {
  const int64_t added = std::ssize(shape) - x.rank();
  if (added < 0) throw ProgramError(str(x.shape()) + " cannot broadcast to " + str(shape));
  Axes axes = ShardingRule::sequence(added);
  Shape kept;
  for (auto [axis, size] : llvm::enumerate(x.shape())) {
    if (size == 1 && shape[added + axis] != 1) {
      axes.push_back(added + static_cast<int64_t>(axis));
    } else {
      kept.push_back(size);
    }
  }
  return broadcast(reshape(x, kept), shape, axes);
}

void broadcastOperands(Builder& b, mlir::Operation* op) {
  const mlir::OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(op);
  const Index shape = typeOf(op->getResult(0)).getShape();
  for (mlir::OpOperand& operand : op->getOpOperands()) {
    const Tensor x = b(operand.get());
    if (x.shape() == shape) continue;
    const Tensor uniform = uniformAs(x, shape);
    operand.set((uniform ? uniform : broadcastTo(x, shape)).value());
  }
}

// ---------------------------------------------------------------------------------------- slice

void SliceOp::inferShapes(ShapeInference& s) {
  s.expectAxis(getAxis(), s.operand().rank());
  expect(getStep() != 0, "the step of a slice cannot be 0");
  expect(s.declared().rank() == s.operand().rank(), "a slice keeps its operand's rank");
  Shape shape(s.operand().getShape());
  const Size extent = std::exchange(shape[getAxis()], s.declared().dim(getAxis()));
  const Size count = shape[getAxis()];
  auto reason = [&] {
    return "the slice of " + count.str() + " elements from " + getStart().str() +
           " must lie within axis " + std::to_string(getAxis()) + " of " +
           str(s.operand().getShape());
  };
  const Size last = getStart() + (count - 1) * getStep();
  const auto [low, high] =
      getStep() > 0 ? std::pair(getStart(), last) : std::pair(last, getStart());
  s.require(lessEqual(0, count), reason);
  for (const Condition& bound : {lessEqual(0, low), less(high, extent)}) {
    if (count == 0) break;
    s.require(count.isConstant() ? bound : anyOf({bound, equal(count, 0)}), reason);
  }
  s.result(s.operand().getElement(), shape);
}

Shape SliceOp::sourceIndex(Index index) {
  Shape source(index);
  source[getAxis()] = getStart() + index[getAxis()] * getStep();
  return source;
}

bool SliceOp::dropsElements() { return true; }
llvm::StringRef SliceOp::torchName() { return "slice"; }

Tensor SliceOp::writeBack(Builder&, Tensor base, Tensor written) {
  return writeToPart(*this, base, written);
}

Tensor SliceOp::gradient(Builder&, unsigned, Tensor g) {
  return pad(g, getAxis(), getStart(), typeOf(getOperand()).dim(getAxis()), getStep());
}

ShardingRule SliceOp::shardingRule() {
  return partRule(getType().rank(), getAxis(), getStart(), getStep(), getType().dim(getAxis()),
                  getOperand().getType().dim(getAxis()));
}

Tensor SliceOp::divide(Builder& b, PlacedTypes placed) {
  const Placement from = placed(getOperand()).getPlacement();
  const Placement to = placed(getResult()).getPlacement();
  if (to.axis != getAxis()) return {};
  if (from != to) return shiftShares(b(getOperand()), from, to, getStart());
  setStartAttr(SizeAttr::get(getContext(), floorDiv(getStart(), to.rows) * to.local()));
  return {};
}

Tensor SliceOp::simplify(Builder& b) {
  const Tensor x = b(getOperand());
  if (getStart() == 0 && getStep() == 1 && x.type() == getType()) return x;
  return uniformAs(x, getType().getShape());
}

Tensor slice(const Tensor& x, int64_t axis, const Size& start, const Size& count, int64_t step) {
  axis = x.axis(axis);
  if (start == 0 && step == 1 && count == x.dim(axis)) return x;
  Shape shape(x.shape());
  shape[axis] = count;
  return x.builder().apply<SliceOp>({x}, {{"axis", axis}, {"start", start}, {"step", step}},
                                    checkedType(x.element(), shape));
}

Tensor flip(const Tensor& x, int64_t axis) {
  return slice(x, axis, x.dim(axis) - 1, x.dim(axis), -1);
}

// -------------------------------------------------------------------------------------- windows

void WindowsOp::inferShapes(ShapeInference& s) {
  s.expectAxis(getAxis(), s.operand().rank());
  Shape shape(s.operand().getShape());
  shape[getAxis()] = countWindows(s, shape[getAxis()], getSize(), getStep(), getDilation());
  shape.push_back(getSize());
  s.result(s.operand().getElement(), shape);
}

Shape WindowsOp::sourceIndex(Index index) {
  Shape source(index.drop_back());
  source[getAxis()] = index[getAxis()] * getStep() + index.back() * getDilation();
  return source;
}

bool WindowsOp::dropsElements() { return true; }
llvm::StringRef WindowsOp::torchName() { return "slice"; }
bool WindowsOp::repeatsElements() { return getSize() > getStep() || getDilation() > 1; }

Tensor WindowsOp::writeBack(Builder&, Tensor base, Tensor written) {
  return repeatsElements() ? Tensor() : writeToPart(*this, base, written);
}

Tensor WindowsOp::gradient(Builder&, unsigned, Tensor g) {
  return fold(g, getAxis(), typeOf(getOperand()).dim(getAxis()), getStep(), getDilation());
}

ShardingRule WindowsOp::shardingRule() {
  ShardingRule rule = ShardingRule::alike(1, getType().rank() - 1, getAxis());
  rule.results[0].push_back(ShardingRule::kWhole);
  return rule;
}

Tensor WindowsOp::simplify(Builder& b) { return uniformAs(b(getOperand()), getType().getShape()); }

Tensor windows(const Tensor& x, int64_t axis, int64_t size, int64_t step, int64_t dilation) {
  return x.builder().apply<WindowsOp>(
      {x}, {{"axis", x.axis(axis)}, {"size", size}, {"step", step}, {"dilation", dilation}});
}

// ------------------------------------------ detach, straight_through, optimization_barrier, copy

void DetachOp::inferShapes(ShapeInference& s) { s.result(s.operand()); }
Shape DetachOp::sourceIndex(Index index) { return Shape(index); }
bool DetachOp::stopsGradient() { return true; }
Tensor DetachOp::gradient(Builder&, unsigned, Tensor) { return {}; }
llvm::SmallVector<Tensor> DetachOp::decompose(Builder& b) { return {b(getOperand())}; }

// Autograd does not see a write through a detached tensor.
Tensor DetachOp::writeBack(Builder&, Tensor base, Tensor written) {
  return straightThrough(written, base);
}

Tensor detach(const Tensor& x) {
  return isFloat(x.element()) ? x.builder().apply<DetachOp>({x}) : x;
}

void StraightThroughOp::inferShapes(ShapeInference& s) {
  s.expectSameElements(0, 1);
  s.result(s.operand().with(s.same(s.operand(0).getShape(), s.operand(1).getShape(), [] {
    return "a value and its gradient's path must have one shape";
  })));
}

Tensor StraightThroughOp::gradient(Builder&, unsigned operand, Tensor g) {
  return operand == 1 ? g : Tensor();
}

llvm::SmallVector<Tensor> StraightThroughOp::decompose(Builder& b) { return {b(getValue())}; }

Tensor straightThrough(const Tensor& value, const Tensor& path) {
  return value.builder().apply<StraightThroughOp>({value, path});
}

void OptimizationBarrierOp::inferShapes(ShapeInference& s) { s.result(s.operand()); }
Shape OptimizationBarrierOp::sourceIndex(Index index) { return Shape(index); }

ShardingRule OptimizationBarrierOp::shardingRule() {
  return ShardingRule::alike(1, getType().rank());
}

Tensor optimizationBarrier(const Tensor& x) {
  return x.builder().apply<OptimizationBarrierOp>({x});
}

void CopyOp::inferShapes(ShapeInference& s) {
  if (auto order = getOrder()) expectPermutation(*order, s.operand().rank());
  s.result(s.operand());
}

Tensor CopyOp::gradient(Builder&, unsigned, Tensor g) { return g; }

mlir::Value CopyOp::emitElement(Emitter& e, Index index) { return e.element(getOperand(), index); }

Tensor copy(const Tensor& x, llvm::ArrayRef<int64_t> order) {
  if (llvm::is_sorted(order)) return x.builder().apply<CopyOp>({x});
  return x.builder().apply<CopyOp>({x}, {{"order", order}});
}

}  // namespace lockstep
