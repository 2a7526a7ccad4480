#include "ops/patterns/mask_terms.h"

#include <cmath>
#include "ops/attention.h"
#include "ops/core/blocks.h"
#include "ops/generator_ops.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/pointwise_ops.h"
#include "ops/view_ops.h"
#include "ops/views.h"

namespace lockstep {
namespace {

using mlir::Operation;
using Kind = MaskTerm::Kind;

// How many ops one search may visit. Beyond that, a tensor is taken as it is.
constexpr int kMostSteps = 256;

Tensor withRank(const Tensor& x, int64_t rank) {
  Shape shape(rank - x.rank(), 1);
  llvm::append_range(shape, x.shape());
  return reshape(x, shape);
}

// What `view` does to its operand, done to a tensor that broadcasts to that. Null if it would mix
// axes.
Tensor through(Operation* view, const Tensor& x) {
  const TensorType from = typeOf(view->getOperand(0));
  if (auto op = llvm::dyn_cast<TransposeOp>(view)) return transpose(x, op.getOrder());
  if (auto op = llvm::dyn_cast<BroadcastOp>(view)) {
    Shape shape(x.shape());
    for (const int64_t axis : op.getAxes()) shape.insert(shape.begin() + axis, 1);
    return reshape(x, shape);
  }
  if (auto op = llvm::dyn_cast<SliceOp>(view)) {
    const int64_t axis = op.getAxis();
    if (x.dim(axis) == 1) return x;
    return slice(x, axis, op.getStart(), op.getType().dim(axis), op.getStep());
  }
  if (!llvm::isa<ReshapeOp>(view)) return llvm::isa<DetachOp, CopyOp>(view) ? x : Tensor();
  Shape shape;
  int64_t axis = 0;
  for (const Size& extent : typeOf(view->getResult(0)).getShape()) {
    while (axis < from.rank() && from.dim(axis) == 1) ++axis;
    if (extent != 1 && (axis == from.rank() || from.dim(axis) != extent)) return {};
    shape.push_back(extent == 1 ? 1 : x.dim(axis++));
  }
  return reshape(x, shape);
}

class Splitter {
 public:
  explicit Splitter(Builder& b) : b_(b) {}

  MaskParts condition(const Tensor& x, bool negated) {
    return split(
        x, [&](const Tensor& under) { return condition(under, negated); },
        [&](Operation* op) { return conditionOf(op, negated); },
        [&](const Tensor& leaf) {
          const std::optional<double> number = constantValue(leaf);
          if (number && (*number == 0) == negated) return MaskParts();
          const Tensor truth = cast(leaf, b_.getI1Type());
          return MaskParts{.terms = {{Kind::IsTrue, {negated ? ~truth : truth}}}};
        });
  }

  MaskParts bias(const Tensor& x, bool findsFloors) {
    if (constantValue(x) == 0) return {};
    return split(
        x, [&](const Tensor& under) { return bias(under, findsFloors); },
        [&](Operation* op) { return biasOf(op, findsFloors); },
        [&](const Tensor& leaf) { return MaskParts{.biases = {cast(leaf, b_.getF32Type())}}; });
  }

 private:
  using Maybe = std::optional<MaskParts>;

  // Looks under a view by `again`, or into another op by `byOp`, or else takes `x` as a `leaf`.
  MaskParts split(const Tensor& x, llvm::function_ref<MaskParts(const Tensor&)> again,
                  llvm::function_ref<Maybe(Operation*)> byOp,
                  llvm::function_ref<MaskParts(const Tensor&)> leaf) {
    if (const Tensor uniform = uniformAs(x, Shape(x.rank(), 1))) return leaf(uniform);
    Operation* op = producerOf(x.value());
    if (++steps_ > kMostSteps) return leaf(x);
    if (llvm::isa<View, CopyOp>(op)) {
      MaskParts parts = again(b_(op->getOperand(0)));
      return parts.map([&](const Tensor& y) { return through(op, y); }) ? parts : leaf(x);
    }
    Maybe parts = byOp(op);
    if (!parts) return leaf(x);
    parts->map([&](const Tensor& y) { return withRank(y, x.rank()); });
    return *parts;
  }

  // A sum of int64, as the parts' biases.
  MaskParts sum(const Tensor& x, bool negative) {
    return split(
        x, [&](const Tensor& under) { return sum(under, negative); },
        [&](Operation* op) -> Maybe {
          if (!llvm::isa<AddOp, SubOp>(op) || !x.element().isInteger(64)) return std::nullopt;
          return both(sum(operand(op, 0), negative),
                      sum(operand(op, 1), negative != llvm::isa<SubOp>(op)));
        },
        [&](const Tensor& leaf) {
          const Tensor wide = cast(leaf, b_.getI64Type());
          return MaskParts{.biases = {negative ? -wide : wide}};
        });
  }

  Tensor operand(Operation* op, unsigned number) { return b_(op->getOperand(number)); }

  static MaskParts both(MaskParts first, const MaskParts& second) {
    first.append(second);
    return first;
  }

  // The left side may be negated.
  MaskParts compare(Kind kind, const Tensor& left, const Tensor& right, bool negative = false) {
    const MaskParts first = sum(left, negative);
    const MaskParts all = both(first, sum(right, false));
    return {.terms = {{kind, {all.biases.begin(), all.biases.end()}, first.biases.size()}}};
  }

  MaskParts below(Kind kind, const Tensor& low, const Tensor& high) {
    auto distance = low.value().getDefiningOp<AbsOp>();
    if (!distance || !low.element().isInteger(64)) return compare(kind, low, high);
    return both(compare(kind, operand(distance, 0), high),
                compare(kind, operand(distance, 0), high, /*negative=*/true));
  }

  Maybe conditionOf(Operation* op, bool negated) {
    if (!op->hasTrait<Pointwise>()) return std::nullopt;
    const Tensor x = operand(op, 0);
    const Tensor last = b_(op->getOperands().back());
    const bool logical = isBool(last.element());
    if (llvm::isa<CastOp>(op) && (logical || isBool(typeOf(op->getResult(0)).getElement())))
      return condition(x, negated);
    if (logical && (negated ? llvm::isa<OrOp, AddOp>(op) : llvm::isa<AndOp, MulOp>(op)))
      return both(condition(x, negated), condition(last, negated));
    if (logical && llvm::isa<XorOp>(op) && constantValue(last) == 1) return condition(x, !negated);
    if (llvm::isa<SelectOp>(op) && constantValue(last) == 0) {
      if (constantValue(operand(op, 1)).value_or(0) != 0) return condition(x, negated);
      if (!negated) return both(condition(x, false), condition(operand(op, 1), false));
    }
    const bool equality = llvm::isa<EqualOp, NotEqualOp>(op);
    const bool wantsEqual = llvm::isa<EqualOp>(op) != negated;
    if (equality && constantValue(last) == 0) return condition(x, wantsEqual);
    if (isFloat(last.element())) return std::nullopt;
    if (equality && wantsEqual) return compare(Kind::Equal, x, last);
    if (!llvm::isa<LessOp, LessEqualOp>(op)) return std::nullopt;
    const Kind kind = llvm::isa<LessOp>(op) != negated ? Kind::Less : Kind::AtMost;
    return negated ? below(kind, last, x) : below(kind, x, last);
  }

  Maybe biasOf(Operation* op, bool findsFloors) {
    if (llvm::isa<CastOp>(op) && isHalf(operand(op, 0).element()) &&
        typeOf(op->getResult(0)).getElement().isF32())
      return bias(operand(op, 0), findsFloors);
    if (llvm::isa<AddOp>(op) && operand(op, 0).element().isF32())
      return both(bias(operand(op, 0), findsFloors), bias(operand(op, 1), findsFloors));
    for (unsigned side = 1; side <= 2 && llvm::isa<SelectOp>(op); ++side) {
      const double low = constantValue(operand(op, side)).value_or(0);
      if (!(low <= kExcludedScore) || (std::isfinite(low) && !findsFloors)) continue;
      MaskParts hiding = condition(operand(op, 0), /*negated=*/side == 1);
      if (std::isfinite(low)) hiding = {.floored = hiding.terms, .floors = 1};
      return both(hiding, bias(operand(op, 3 - side), findsFloors));
    }
    return std::nullopt;
  }

  Builder& b_;
  int steps_ = 0;
};

// `index` is into a shape to which `x` broadcasts.
Shape indexInto(mlir::Value x, llvm::ArrayRef<Size> index) {
  const llvm::ArrayRef<Size> shape = typeOf(x).getShape();
  Shape own(index.take_back(shape.size()));
  for (auto [place, extent] : llvm::zip(own, shape)) {
    if (extent == 1) place = 0;
  }
  return own;
}

std::optional<Size> elementAsSize(mlir::Value x, llvm::ArrayRef<Size> index, int& steps) {
  Operation* op = producerOf(x);
  if (!typeOf(x).getElement().isInteger(64) || ++steps > kMostSteps) return std::nullopt;
  if (auto view = llvm::dyn_cast<View>(op))
    return elementAsSize(op->getOperand(0), view.sourceIndex(index), steps);
  if (llvm::isa<IotaOp>(op)) return index[0];
  Builder b(op->getContext());
  if (const std::optional<double> number = constantValue(b(x)))
    return std::abs(*number) < INT32_MAX ? std::optional<Size>(std::llround(*number))
                                         : std::nullopt;
  if (!llvm::isa<AddOp, SubOp, NegOp, CopyOp>(op)) return symbolicValue(b(x));
  Size total;
  for (mlir::OpOperand& operand : op->getOpOperands()) {
    const std::optional<Size> part =
        elementAsSize(operand.get(), indexInto(operand.get(), index), steps);
    if (!part) return std::nullopt;
    const bool negative =
        llvm::isa<NegOp>(op) || (llvm::isa<SubOp>(op) && operand.getOperandNumber() == 1);
    total += negative ? -*part : *part;
  }
  return total;
}

}  // namespace

Tensor MaskTerm::holds() const {
  if (kind == Kind::IsTrue) return addends.front();
  std::array<Tensor, 2> sides;
  for (auto [i, addend] : llvm::enumerate(addends)) {
    Tensor& side = sides[i < left ? 0 : 1];
    side = side ? side + addend : addend;
  }
  return kind == Kind::Equal  ? equal(sides[0], sides[1])
         : kind == Kind::Less ? less(sides[0], sides[1])
                              : lessEqual(sides[0], sides[1]);
}

void MaskParts::append(const MaskParts& more) {
  terms.append(more.terms);
  floored.append(more.floored);
  biases.append(more.biases);
  floors += more.floors;
}

bool MaskParts::map(llvm::function_ref<Tensor(const Tensor&)> change) {
  auto changeAll = [&](auto& tensors) {
    return llvm::all_of(tensors, [&](Tensor& x) { return bool(x = change(x)); });
  };
  return changeAll(biases) && llvm::all_of(llvm::concat<MaskTerm>(terms, floored),
                                           [&](MaskTerm& term) { return changeAll(term.addends); });
}

MaskParts partsOfCondition(const Tensor& x, bool negated) {
  return Splitter(x.builder()).condition(x, negated);
}

MaskParts partsOfBias(const Tensor& x, bool findsFloors) {
  return Splitter(x.builder()).bias(x, findsFloors);
}

std::optional<Size> elementAsSize(mlir::Value x, llvm::ArrayRef<Size> index) {
  int steps = 0;
  return elementAsSize(x, indexInto(x, index), steps);
}

}  // namespace lockstep
