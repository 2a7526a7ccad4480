#include "ops/patterns/row_liveness.h"

#include <limits>

#include "llvm/ADT/TypeSwitch.h"
#include "ops/attention.h"
#include "ops/attention_ops.h"
#include "ops/contraction_ops.h"
#include "ops/core/addressing.h"
#include "ops/core/blocks.h"
#include "ops/generators.h"
#include "ops/indexing_ops.h"
#include "ops/normalization_ops.h"
#include "ops/padding.h"
#include "ops/padding_ops.h"
#include "ops/pointwise.h"
#include "ops/pointwise_ops.h"
#include "ops/precision.h"
#include "ops/reduction_ops.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"
#include "ops/views.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;
// Null stands for all the rows.
using Live = std::optional<LiveRows>;

// The slope of a normalisation at zero grows as epsilon^-1.5, which must fit in float32.
constexpr double kLeastEpsilon = 1e-20;
// A bias this low leaves its key no weight beside one with less than half of it.
constexpr double kExcluded = -1e30;
// A tensor with more uses is likely read token by token, by a loop that needs them all.
constexpr unsigned kMostUsesOfSliced = 4;

// The axes in [first, end) whose extent is not 1.
Axes longAxes(Value value, int64_t first, int64_t end) {
  Axes axes;
  for (int64_t axis = first; axis < end; ++axis) {
    if (typeOf(value).dim(axis) != 1) axes.push_back(axis);
  }
  return axes;
}

// `x` has a boolean for each element of the first axes of `value`, or broadcasts to that.
Live rowsWhere(const Tensor& x, Value value, int64_t count) {
  Axes axes = longAxes(value, 0, count);
  if (axes.empty()) return std::nullopt;
  const llvm::ArrayRef<Size> shape = typeOf(value).getShape().take_front(count);
  return LiveRows{std::move(axes), reshape(broadcastTo(x, shape), product(shape)).value()};
}

// `place` gives an axis's number in the operand, or -1 if it is not there as it is.
Live renumbered(Live live, llvm::function_ref<int64_t(int64_t)> place) {
  if (!live) return live;
  for (int64_t& axis : live->axes) {
    axis = place(axis);
    if (axis < 0) return std::nullopt;
  }
  return live;
}

Live unlessAlong(const Live& live, llvm::ArrayRef<int64_t> axes) {
  return renumbered(live, [&](int64_t axis) { return llvm::is_contained(axes, axis) ? -1 : axis; });
}

// Each run of neighbouring axes of `from` must be such a run in `to`.
Live regrouped(const LiveRows& live, Value from, Value to) {
  const llvm::ArrayRef<Size> before = typeOf(from).getShape();
  const llvm::ArrayRef<Size> after = typeOf(to).getShape();
  const auto boundary = [&](int64_t axis) {
    for (int64_t count = 0; count <= std::ssize(after); ++count) {
      if (product(after.take_front(count)) == product(before.take_front(axis))) return count;
    }
    return int64_t{-1};
  };
  LiveRows result{{}, live.mask};
  for (const int64_t* axis = live.axes.begin(); axis != live.axes.end(); ++axis) {
    const int64_t first = boundary(*axis);
    while (axis + 1 != live.axes.end() && axis[1] > *axis &&
           longAxes(from, *axis + 1, axis[1]).empty())
      ++axis;
    const int64_t end = boundary(*axis + 1);
    if (first < 0 || end <= first) return std::nullopt;
    result.axes.append(longAxes(to, first, end));
  }
  return result;
}

class Analysis {
 public:
  explicit Analysis(Builder& b) : b_(b) {}

  llvm::DenseMap<Value, LiveRows> run(mlir::Block& block) && {
    b_.setInsertionPointToEnd(&block);
    for (const std::vector<Operation*> ops = ownOps(block); Operation* op : llvm::reverse(ops)) {
      b_.setLocation(op->getLoc());
      if (!bodiesOf(op).empty() || op->getNumResults() == 0 ||
          !op->getResults().drop_front().use_empty()) {
        for (const Value input : inputsOf(op)) need(input, std::nullopt);
        continue;
      }
      const Value result = op->getResult(0);
      const Live live = live_.contains(result) ? Live(live_.at(result)) : std::nullopt;
      for (mlir::OpOperand& operand : op->getOpOperands()) {
        if (llvm::isa<CastLikeOp>(op) && operand.getOperandNumber() == 1) continue;  // only a type
        const bool isActivation = isFloat(typeOf(operand.get()).getElement());
        need(operand.get(), isActivation ? ofOperand(operand, live) : std::nullopt);
      }
    }
    return std::move(live_);
  }

 private:
  // Adds one user's rows to those of the others.
  void need(Value value, const Live& live) {
    if (whole_.contains(value)) return;
    const auto known = live_.find(value);
    if (!live || (known != live_.end() && known->second.axes != live->axes)) {
      live_.erase(value);
      whole_.insert(value);
    } else if (known == live_.end()) {
      live_[value] = *live;
    } else {
      known->second.mask = either(known->second.mask, live->mask);
    }
  }

  // A residual stream meets the same masks again and again.
  Value either(Value x, Value y) {
    const auto covers = [](Value whole, Value part) {
      auto both = whole.getDefiningOp<OrOp>();
      return whole == part || (both && llvm::is_contained(both->getOperands(), part));
    };
    if (covers(x, y)) return x;
    if (covers(y, x)) return y;
    return (b_(x) | b_(y)).value();
  }

  Live ofOperand(mlir::OpOperand& operand, const Live& live) {
    Operation* op = operand.getOwner();
    if (llvm::isa<FusedAttentionOp>(op)) return ofAttention(operand, live);
    if (llvm::isa<CastLikeOp>(op)) return live;
    if (op->hasTrait<Pointwise>() || llvm::isa<CopyOp>(op)) return ofPointwise(operand, live);
    if (auto part = llvm::dyn_cast<SliceOp>(op)) return ofSlice(part, live);
    if (!live || operand.getOperandNumber() != 0) return std::nullopt;
    return llvm::TypeSwitch<Operation*, Live>(op)
        .Case([&](ReshapeOp view) { return regrouped(*live, view, view.getOperand()); })
        .Case([&](TransposeOp view) {
          return renumbered(live, [&](int64_t axis) { return view.getOrder()[axis]; });
        })
        .Case([&](BroadcastOp view) {
          return renumbered(unlessAlong(live, view.getAxes()), [&](int64_t axis) {
            return axis - llvm::count_if(view.getAxes(), [&](int64_t x) { return x < axis; });
          });
        })
        .Case([&](PadOp padded) { return unlessAlong(live, padded.getAxis()); })
        .Case([&](MatMulOp product) {
          return product.getType().rank() == 2 ? unlessAlong(live, 1) : std::nullopt;
        })
        .Case([&](SoftmaxOp softmax) { return unlessAlong(live, softmax.getAxis()); })
        .Case([&](NormalizeOp norm) {
          return norm.getEpsilon().convertToDouble() >= kLeastEpsilon
                     ? unlessAlong(live, norm.getAxes())
                     : std::nullopt;
        })
        .Case([&](ReduceOp total) {
          if (total.reduction() != Reduction::Sum) return Live();
          return renumbered(live, [&](int64_t axis) {
            for (const int64_t gone : total.getAxes()) axis += gone <= axis ? 1 : 0;
            return axis;
          });
        })
        .Case([&](GatherOp picked) {
          return renumbered(live,
                            [&](int64_t axis) { return axis < picked.getBatch() ? axis : -1; });
        })
        .Default([](Operation*) { return std::nullopt; });
  }

  // Whether `value` is a sum or a mean of squares.
  bool isSquares(Value value) {
    Operation* op = producerOf(baseOf(value));
    if (llvm::isa<MulOp>(op)) return op->getOperand(0) == op->getOperand(1);
    const bool divides = llvm::isa<DivOp>(op) && constantValue(b_(op->getOperand(1))) > 0;
    return (divides || llvm::isa<ReduceOp>(op)) && isSquares(op->getOperand(0));
  }

  bool isAlwaysFinite(mlir::OpOperand& operand) {
    Operation* op = operand.getOwner();
    if (llvm::isa<RsqrtOp>(op)) {
      auto sum = operand.get().getDefiningOp<AddOp>();
      // For the sake of another user, the sum itself might be zeroed.
      return sum && sum->hasOneUse() && isSquares(sum->getOperand(0)) &&
             constantValue(b_(sum->getOperand(1))) >= kLeastEpsilon;
    }
    if (llvm::isa<DivOp>(op)) return constantValue(b_(op->getOperand(1))).value_or(0) != 0;
    return llvm::isa<AddOp, SubOp, MulOp, NegOp, ReluOp, SigmoidOp, TanhOp, ErfOp, GeluOp,
                     MaximumOp, MinimumOp, SelectOp, CopyOp>(op);
  }

  // Where a select takes this operand, or a mask of integers that multiplies it is not zero.
  Tensor whereKept(mlir::OpOperand& operand) {
    Operation* op = operand.getOwner();
    const unsigned number = operand.getOperandNumber();
    if (llvm::isa<SelectOp>(op))
      return number == 1 ? b_(op->getOperand(0)) : ~b_(op->getOperand(0));
    if (!llvm::isa<MulOp>(op)) return {};
    const Value factor = op->getOperand(1 - number);
    auto converted = baseOf(factor).getDefiningOp<CastOp>();
    return converted && !isFloat(typeOf(converted.getOperand()).getElement())
               ? notEqual(b_(factor), 0)
               : Tensor();
  }

  Live ofPointwise(mlir::OpOperand& operand, const Live& live) {
    if (!isAlwaysFinite(operand)) return std::nullopt;
    const TensorType result = typeOf(operand.getOwner()->getResult(0));
    const TensorType own = typeOf(operand.get());
    if (live) {
      return renumbered(live, [&](int64_t axis) {
        const int64_t place = axis - (result.rank() - own.rank());
        return place >= 0 && own.dim(place) == result.dim(axis) ? place : -1;
      });
    }
    const Tensor kept = own.getShape() == result.getShape() ? whereKept(operand) : Tensor();
    if (!kept || kept.rank() != own.rank()) return std::nullopt;
    int64_t count = kept.rank();
    while (count > 0 && kept.dim(count - 1) == 1) --count;
    return rowsWhere(reshape(kept, kept.shape().take_front(count)), operand.get(), count);
  }

  Live ofSlice(SliceOp op, const Live& live) {
    const Value whole = op.getOperand();
    const int64_t axis = op.getAxis();
    const TensorType type = op.getType();
    // Of [batch, places, features].
    const bool takesTokens =
        type.rank() == 3 && axis == 1 && !whole.hasNUsesOrMore(kMostUsesOfSliced + 1);
    Tensor taken;
    if (takesTokens && type.dim(1) == 1) {
      taken = constant(b_, TensorType::of(b_.getI1Type(), {1, 1}), 1);
    } else if (takesTokens && live && live->axes == longAxes(op, 0, 2)) {
      taken = reshape(b_(live->mask), type.getShape().take_front(2));
    }
    if (!taken) return unlessAlong(live, axis);
    return rowsWhere(pad(taken, 1, op.getStart(), typeOf(whole).dim(1), op.getStep()), whole, 2);
  }

  // A key counts if a query that counts may give it any weight.
  Live ofAttention(mlir::OpOperand& operand, Live live) {
    auto op = llvm::cast<FusedAttentionOp>(operand.getOwner());
    if (live && live->axes != longAxes(op.getResult(), 0, 2)) live.reset();
    if (operand.getOperandNumber() == 0) return live;
    if (operand.getOperandNumber() == 1) keys_ = ofKeys(op, live);
    return operand.getOperandNumber() <= 2 ? keys_ : std::nullopt;
  }

  Live ofKeys(FusedAttentionOp op, const Live& live) {
    const AttentionMasks<Value> masks = masksOf(op);
    const llvm::ArrayRef<Size> queries = typeOf(op.getQuery()).getShape().take_front(2);
    const Shape keys = {1, typeOf(op.getKey()).dim(1)};
    const auto largest = [](const Tensor& x) { return unsqueeze(reduce(x, Reduction::Max, 1), 1); };
    const Tensor asks = live ? reshape(b_(live->mask), queries) : Tensor();
    Tensor seen;
    if (masks.bias && longAxes(masks.bias, 1, 3).empty()) {
      const Tensor bias = reshape(b_(masks.bias), {typeOf(masks.bias).dim(0), keys[1]});
      if (!bias.element().isF32()) return std::nullopt;
      Tensor hidden = equal(bias, -std::numeric_limits<double>::infinity());
      if (!masks.causal && !masks.spans && !masks.keySegments)
        hidden = hidden | (lessEqual(bias, kExcluded) & less(kExcluded / 2, largest(bias)));
      seen = ~hidden;
    }
    if (masks.causal && asks) {
      const Tensor last = largest(select(asks, iota(b_, queries, 1), -1));
      const Tensor reached = lessEqual(iota(b_, keys, 1), last);
      seen = seen ? seen & reached : reached;
    }
    if (!seen) return std::nullopt;
    if (masks.spans) {
      const Tensor takesAll = less(squeeze(slice(b_(masks.spans), 2, 1, 1), 2), 0);
      seen = seen | largest(asks ? asks & takesAll : takesAll);
    }
    return rowsWhere(seen, op.getKey(), 2);
  }

  Builder& b_;
  llvm::DenseMap<Value, LiveRows> live_;
  llvm::DenseSet<Value> whole_;
  Live keys_;  // of the attention at hand
};

}  // namespace

llvm::DenseMap<Value, LiveRows> findLiveRows(Builder& b, mlir::Block& block) {
  return Analysis(b).run(block);
}

}  // namespace lockstep
