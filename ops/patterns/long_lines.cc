// A scan, a sort and a scatter go through each line in order. For a target whose threads are many
// and slow, this divides a long line among them. Nothing is atomic, and the order of every sum
// follows from the sizes and the indices alone.
//
// Lengths are symbols, so each has a fixed number of rounds, and the last takes whatever is left.

#include "ops/patterns/long_lines.h"

#include "ops/generators.h"
#include "ops/indexing.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/reduction_ops.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep {
namespace {

// The most elements that a thread takes in one round, and the rounds before the last.
constexpr int64_t kScanRun = 128;
constexpr int64_t kScatterRun = 64;
constexpr int kRounds = 2;
constexpr int64_t kWays = 16;
constexpr int64_t kLongestRun = int64_t{1} << 20;
// This many lines keep a GPU busy as they are.
constexpr int64_t kManyLines = 16384;

bool isAtMost(const Size& length, int64_t most) {
  return length.constant().value_or(INT64_MAX) <= most;
}

// With `axis` cut into runs, of which the last is filled with zeros.
Tensor inRuns(const Tensor& x, int64_t axis, int64_t run) {
  Shape shape(x.shape());
  shape[axis] = ceilDiv(x.dim(axis), run);
  shape.insert(shape.begin() + axis + 1, run);
  return reshape(pad(x, axis, 0, shape[axis] * run), shape);
}

Tensor fromRuns(const Tensor& x, int64_t axis, const Size& length) {
  return slice(flatten(x, axis, axis + 1), axis, 0, length);
}

// Each element along `axis` is the one before it, and the first is `first`.
Tensor shifted(const Tensor& x, int64_t axis, const Tensor& first) {
  const Tensor later = slice(pad(x, axis, 1, x.dim(axis) + 1), axis, 0, x.dim(axis));
  return select(equal(iota(x.builder(), x.shape(), axis), 0), first, later);
}

// Each run is scanned alone, and then combined with the total of those before it.
Tensor scanInRounds(const Tensor& x, Reduction reduction, int64_t axis, int rounds) {
  if (rounds == 0 || isAtMost(x.dim(axis), kScanRun)) return cumulate(x, reduction, axis);
  const Tensor runs = inRuns(x, axis, kScanRun);
  const Tensor totals =
      scanInRounds(reduce(runs, reduction, axis + 1), reduction, axis, rounds - 1);
  const Tensor before = shifted(totals, axis, identityOf(x.builder(), totals.type(), reduction));
  return fromRuns(
      combine(reduction, unreduce(before, runs, axis + 1), cumulate(runs, reduction, axis + 1)),
      axis, x.dim(axis));
}

Tensor mergeSort(const Tensor& keys, bool descending) {
  Builder& b = keys.builder();
  Tensor order = iota(b, keys.shape(), -1);
  for (int64_t run = 1; run <= kLongestRun && !isAtMost(keys.dim(-1), run); run *= kWays) {
    const mlir::Attribute ways = run < kLongestRun ? b.getI64IntegerAttr(kWays) : nullptr;
    order = b.apply<MergeOp>({keys, order},
                             {{"run", run}, {"ways", ways}, {"descending", b.flag(descending)}});
  }
  return order;
}

// For each element, how many along the last axis equal it.
Tensor countEqual(const Tensor& x) {
  Shape pairs(x.shape());
  pairs.push_back(x.dim(-1));
  const Tensor same = equal(broadcast(x, pairs, x.rank()), broadcast(x, pairs, x.rank() - 1));
  return sum(cast(same, x.element()), -1);
}

// Indices are [b..., m], and updates have their m at `axis`.
class SortedScatter {
 public:
  explicit SortedScatter(ScatterOp op)
      : op_(op),
        axis_(op.getAxis()),
        last_(op.getBatch()),
        kind_(parseReduction(op.getKind().value_or(""))) {}

  Tensor run(const Tensor& base, const Tensor& index, const Tensor& updates) {
    Builder& b = base.builder();
    const Tensor places = iota(b, index.shape(), last_);
    if (op_.getDistinct()) return apply(base, index, fullLike(index, 1), places, updates);
    const Tensor order = mergeSort(index, /*descending=*/false);
    const Tensor sorted = gather(index, order, last_, last_);
    if (kind_) return inRounds(base, sorted, order, updates, kRounds);
    // Past the end it reads 0, which must differ.
    const Tensor wins = notEqual(sorted + 1, gather(sorted + 1, places + 1, last_, last_));
    return apply(base, sorted, cast(wins, index.element()), order, updates);
  }

 private:
  Tensor apply(const Tensor& base, const Tensor& index, const Tensor& counts, const Tensor& order,
               const Tensor& updates) {
    return base.builder().apply<ScatterRunsOp>(
        {base, index, counts, order, updates},
        {{"axis", axis_}, {"batch", last_}, {"kind", op_.getKindAttr()}});
  }

  // The sorted updates are cut into blocks. Those that go where their block's first goes are
  // combined, and left to the next round. Every other place has all its updates so far in one
  // block.
  Tensor inRounds(const Tensor& base, const Tensor& sorted, const Tensor& order,
                  const Tensor& updates, int rounds) {
    Builder& b = base.builder();
    const Size count = sorted.dim(last_);
    const Tensor begins = notEqual(sorted, shifted(sorted, last_, ~sorted));
    if (rounds == 0 || isAtMost(count, kScatterRun))
      return apply(base, sorted, select(begins, countEqual(sorted), 0), order, updates);

    // The padding becomes the index -1, which is skipped.
    const Tensor blocks = inRuns(sorted + 1, last_, kScatterRun) - 1;
    const Tensor firsts = squeeze(slice(blocks, -1, 0, 1), -1);
    const Tensor waits = equal(blocks, unreduce(firsts, blocks, -1));
    const Tensor counts = fromRuns(select(waits, 0, countEqual(blocks)), last_, count);
    const Tensor picks = select(waits, inRuns(order, last_, kScatterRun), -1);
    Tensor terms = gather(updates, picks, axis_, last_);
    if (kind_ != Reduction::Sum) {
      const Tensor picked =
          gather(constant(b, updates.type().with(b.getI1Type()), 1), picks, axis_, last_);
      terms = select(picked, terms, identityOf(b, terms.type(), *kind_));
    }
    return inRounds(apply(base, sorted, select(begins, counts, 0), order, updates), firsts,
                    iota(b, firsts.shape(), last_), reduce(terms, *kind_, axis_ + 1), rounds - 1);
  }

  ScatterOp op_;
  const int64_t axis_, last_;
  const std::optional<Reduction> kind_;
};

}  // namespace

void CumulateOp::tune(Builder& b, const RewriteOptions& options) {
  const Tensor x = b(getOperand());
  Shape others(x.shape());
  others.erase(others.begin() + getAxis());
  if (!options.target.dividesLines || isAtMost(x.dim(getAxis()), kScanRun) ||
      product(others).constant().value_or(0) >= kManyLines)
    return;
  // As in the op's own kernel, floats are added up in double precision.
  const Tensor wide = isFloat(x.element()) ? cast(x, b.getF64Type()) : x;
  replaceAllUsesWith(
      cast(scanInRounds(wide, *parseReduction(getKind()), getAxis(), kRounds), x.element())
          .value());
}

void ArgSortOp::tune(Builder& b, const RewriteOptions& options) {
  if (options.target.dividesLines)
    replaceAllUsesWith(mergeSort(b(getOperand()), getDescending()).value());
}

Tensor dividedScatter(ScatterOp op, const Tensor& base) {
  Builder& b = base.builder();
  const Tensor index = b(op.getIndex());
  if (isAtMost(product(index.shape().drop_front(op.getBatch())), kScatterRun)) return {};
  const int64_t lastPick = op.getAxis() + index.rank() - op.getBatch() - 1;
  return SortedScatter(op).run(base, flatten(index, op.getBatch(), -1),
                               flatten(b(op.getUpdates()), op.getAxis(), lastPick));
}

}  // namespace lockstep
