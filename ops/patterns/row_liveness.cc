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
using Live = std::optional<RowMask>;

// The slope of a normalisation at zero grows as epsilon^-1.5, which must fit in float32.
constexpr double kLeastEpsilon = 1e-20;
// A tensor with more uses is likely read token by token, by a loop that needs them all.
constexpr unsigned kMostUsesOfSliced = 4;

llvm::ArrayRef<Size> shapeOf(Value value) { return typeOf(value).getShape(); }

// `place` gives the number in the operand of an axis of the result, as RowMask::moved wants it.
Live renumbered(mlir::OpOperand& operand, const Live& live,
                llvm::function_ref<int64_t(int64_t)> place) {
  if (!live) return live;
  return live->moved(shapeOf(operand.getOwner()->getResult(0)), shapeOf(operand.get()), place);
}

Live unlessAlong(mlir::OpOperand& operand, const Live& live, llvm::ArrayRef<int64_t> axes) {
  return renumbered(operand, live,
                    [&](int64_t axis) { return llvm::is_contained(axes, axis) ? -1 : axis; });
}

class Analysis {
 public:
  explicit Analysis(Builder& b) : b_(b) {}

  llvm::DenseMap<Value, RowMask> run(mlir::Block& block) && {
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
  void need(Value value, Live live) {
    if (whole_.contains(value)) return;
    if (live && live_.contains(value)) live = united(live_.at(value), *live, shapeOf(value));
    if (live) {
      live_[value] = *live;
    } else {
      live_.erase(value);
      whole_.insert(value);
    }
  }

  Live united(const RowMask& x, const RowMask& y, llvm::ArrayRef<Size> shape) {
    if (x.digits == y.digits) return RowMask{x.digits, either(x.flags, y.flags)};
    const Tensor first = x.alongAxes(b_, shape);
    const Tensor second = y.alongAxes(b_, shape);
    if (!first || !second || first.rank() != second.rank()) return std::nullopt;
    return RowMask::over(first | second, shape);
  }

  // [batch, places], for a tensor that starts with those; or null.
  Tensor tokensOf(const Live& live, Value value) {
    const Tensor kept = live ? live->alongAxes(b_, shapeOf(value)) : Tensor();
    if (!kept || kept.rank() > 2) return {};
    return broadcastTo(kept.rank() == 1 ? unsqueeze(kept, 1) : kept, shapeOf(value).take_front(2));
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
    if (llvm::isa<CastLikeOp, ReshapeOp>(op)) return live;
    if (op->hasTrait<Pointwise>() || llvm::isa<CopyOp>(op)) return ofPointwise(operand, live);
    if (auto part = llvm::dyn_cast<SliceOp>(op)) return ofSlice(part, live);
    if (!live || operand.getOperandNumber() != 0) return std::nullopt;
    return llvm::TypeSwitch<Operation*, Live>(op)
        .Case([&](TransposeOp view) {
          return renumbered(operand, live, [&](int64_t axis) { return view.getOrder()[axis]; });
        })
        .Case([&](BroadcastOp view) {
          return renumbered(operand, live, [&](int64_t axis) -> int64_t {
            if (llvm::is_contained(view.getAxes(), axis)) return -1;
            return axis - llvm::count_if(view.getAxes(), [&](int64_t x) { return x < axis; });
          });
        })
        .Case([&](PadOp padded) { return unlessAlong(operand, live, padded.getAxis()); })
        .Case([&](MatMulOp product) {
          return product.getType().rank() == 2 ? unlessAlong(operand, live, 1) : std::nullopt;
        })
        .Case([&](SoftmaxOp softmax) { return unlessAlong(operand, live, softmax.getAxis()); })
        .Case([&](NormalizeOp norm) {
          return norm.getEpsilon().convertToDouble() >= kLeastEpsilon
                     ? unlessAlong(operand, live, norm.getAxes())
                     : std::nullopt;
        })
        .Case([&](ReduceOp total) {
          if (total.reduction() != Reduction::Sum) return Live();
          return renumbered(operand, live, [&](int64_t axis) {
            for (const int64_t gone : total.getAxes()) axis += gone <= axis ? 1 : 0;
            return axis;
          });
        })
        .Case([&](GatherOp picked) {
          return renumbered(operand, live,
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
                     ErfGeluOp, MaximumOp, MinimumOp, SelectOp, CopyOp>(op);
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
      return renumbered(operand, live, [&](int64_t axis) {
        const int64_t place = axis - (result.rank() - own.rank());
        return place >= 0 && own.dim(place) == result.dim(axis) ? place : -1;
      });
    }
    const Tensor kept = own.getShape() == result.getShape() ? whereKept(operand) : Tensor();
    if (!kept || kept.rank() != own.rank()) return std::nullopt;
    int64_t count = kept.rank();
    while (count > 0 && kept.dim(count - 1) == 1) --count;
    return RowMask::over(reshape(kept, kept.shape().take_front(count)), own.getShape());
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
    } else if (takesTokens) {
      taken = tokensOf(live, op);
    }
    if (!taken) return unlessAlong(op->getOpOperand(0), live, axis);
    return RowMask::over(pad(taken, 1, op.getStart(), typeOf(whole).dim(1), op.getStep()),
                         shapeOf(whole));
  }

  Live ofAttention(mlir::OpOperand& operand, const Live& live) {
    if (operand.getOperandNumber() == 0) return unlessAlong(operand, live, 3);
    if (operand.getOperandNumber() == 1)
      keys_ = ofKeys(llvm::cast<FusedAttentionOp>(operand.getOwner()), live);
    return operand.getOperandNumber() <= 2 ? keys_ : std::nullopt;
  }

  // A key counts if a query that counts may give it any weight.
  Live ofKeys(FusedAttentionOp op, const Live& live) {
    const AttentionMasks<Value> masks = masksOf(op);
    const llvm::ArrayRef<Size> queries = typeOf(op.getQuery()).getShape().take_front(2);
    const Shape keys = {1, typeOf(op.getKey()).dim(1)};
    const auto largest = [](const Tensor& x) { return unsqueeze(reduce(x, Reduction::Max, 1), 1); };
    const Tensor asks = tokensOf(live, op.getResult());
    Tensor seen;
    if (masks.bias && typeOf(masks.bias).dim(2) == 1) {
      const Tensor bias = squeeze(b_(masks.bias), 2);  // [batch, heads, keys]
      if (!bias.element().isF32()) return std::nullopt;
      Tensor hidden = equal(bias, -std::numeric_limits<double>::infinity());
      if (!masks.causal && !masks.spans && !masks.keySegments) {
        const Tensor top = unsqueeze(reduce(bias, Reduction::Max, 2), 2);
        hidden = hidden | (lessEqual(bias, kExcludedScore) & less(kExcludedScore / 2, top));
      }
      seen = bias.dim(1) == 1 ? squeeze(~hidden, 1) : reduce(~hidden, Reduction::Max, 1);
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
    return RowMask::over(seen, shapeOf(op.getKey()));
  }

  Builder& b_;
  llvm::DenseMap<Value, RowMask> live_;
  llvm::DenseSet<Value> whole_;
  Live keys_;  // of the attention at hand
};

}  // namespace

llvm::DenseMap<Value, RowMask> findLiveRows(Builder& b, mlir::Block& block) {
  return Analysis(b).run(block);
}

}  // namespace lockstep
