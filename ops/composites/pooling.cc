#include "ops/composites/pooling.h"

#include "ops/composites/arithmetic.h"
#include "ops/generators.h"
#include "ops/indexing.h"
#include "ops/padding.h"
#include "ops/precision.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep {
namespace {

Tensor channelsLast(const Tensor& x, int64_t places) { return moveAxis(x, -places - 1, -1); }

Tensor channelsFirst(const Tensor& x, int64_t places) { return moveAxis(x, -1, -places - 1); }

// The position of each element among the spatial axes alone.
Tensor positions(const Tensor& x, int64_t places) {
  Shape shape(x.shape().take_back(places + 1));
  shape.back() = 1;
  return broadcastTo(reshape(iota(x.builder(), product(shape)), shape), x.shape());
}

// The largest of each window and its position, given a function that lays out the windows along a
// new last axis.
Tensors largest(const Tensor& x, int64_t places,
                llvm::function_ref<Tensor(const Tensor&, double fill)> windowsOf) {
  const double least =
      isFloat(x.element()) ? -kInfinity
      : isUnsigned(x.element())
          ? 0
          : static_cast<double>(llvm::minIntN(x.element().getIntOrFloatBitWidth()));
  const Tensor values = windowsOf(x, least);
  const Tensor best = firstExtreme(values, Reduction::Max, -1).value;
  // The position is that of the first largest, or of the last NaN, and never that of padding.
  // Counted from 1 here, so that padding has 0.
  const Tensor numbers = windowsOf(positions(x, places) + 1, 0);
  const Tensor isBest = equal(values, unsqueeze(best, -1)) & less(0, numbers);
  const Tensor first = reduce(select(isBest, numbers, 0x1p62), Reduction::Min, -1);
  const Tensor lastNan = reduce(select(isNan(values), numbers, 0), Reduction::Max, -1);
  const Tensor position = select(isNan(best), lastNan, first) - 1;
  return {channelsFirst(castLike(best, x), places), channelsFirst(position, places)};
}

// Bin i of `count` runs from floor(i*extent / count) to ceil((i + 1)*extent / count).
struct Bins {
  Bins(Builder& b, const Size& extent, const Size& count) {
    Size longest = floorDiv(extent, count) + 2;
    if (extent.isConstant() && count.isConstant()) {
      // Bins start at multiples of gcd / count.
      longest = ceilDiv(extent + count - commonFactor(extent, count), count);
    }
    const Tensor i = iota(b, {count, 1}, 0);
    const Tensor n = sizeLike(i, extent);
    const Tensor m = sizeLike(i, count);
    const Tensor start = i * n / m;
    end = ((i + 1) * n + m - 1) / m;
    length = end - start;
    members = start + iota(b, longest);
  }

  Tensor members;      // [count, longest], of which those from `end` on are not members
  Tensor end, length;  // [count, 1]
};

// The windows of a channels-last tensor, along a new last axis. `inner` fills the padding, and
// `outer` what a last window covers beyond that.
Tensor windowsOver(const Tensor& x, const PoolWindow& window, double inner, double outer) {
  const auto& [sizes, strides, padding, dilations, overhangs] = window;
  const int64_t places = window.places();
  const int64_t first = x.axis(-places - 1);
  const Shape none(x.rank());
  Shape sides = none;
  Shape beyond = none;
  for (int64_t i = 0; i < places; ++i) {
    sides[first + i] = padding[i];
    if (overhangs) beyond[first + i] = strides[i] - 1;
  }
  Tensor y = padWith(padWith(x, sides, sides, inner), none, beyond, outer);
  for (int64_t i = 0; i < places; ++i) {
    y = windows(y, first + i, sizes[i], strides[i], dilations[i]);
    // No window starts past the input's end.
    if (overhangs && window.span(i) < padding[i] + strides[i]) {
      const Size starts = ceilDiv(x.dim(first + i) + padding[i], strides[i]);
      y = slice(y, first + i, 0, min(y.dim(first + i), starts));
    }
  }
  return flatten(y, -places, -1);
}

}  // namespace

Tensors maxPool(const Tensor& input, const PoolWindow& window) {
  return largest(channelsLast(input, window.places()), window.places(),
                 [&](const Tensor& x, double fill) { return windowsOver(x, window, fill, fill); });
}

Tensors globalMaxPool(const Tensor& input, int64_t places) {
  const Tensor x = flatten(channelsLast(input, places), -places - 1, -2);
  const Extreme best = firstExtreme(x, Reduction::Max, -2);
  const Tensor lastNan =
      reduce(select(isNan(x), iota(input.builder(), x.shape(), -2), 0), Reduction::Max, -2);
  const Axes axes = axisRange(-places, 0);
  return {keepAxes(best.value, input, axes), keepAxes(maximum(best.index, lastNan), input, axes)};
}

Tensors adaptiveMaxPool(const Tensor& input, llvm::ArrayRef<Size> counts) {
  const int64_t places = std::ssize(counts);
  return largest(channelsLast(input, places), places, [&](Tensor x, double) {
    const int64_t first = x.axis(-places - 1);
    for (int64_t i = 0; i < places; ++i) {
      // A short bin repeats its last member, which cannot change the first largest.
      const Bins bins(input.builder(), x.dim(first + i), counts[i]);
      x = moveAxis(gather(x, minimum(bins.members, bins.end - 1), first + i), first + i + 1, -1);
    }
    return flatten(x, -places, -1);
  });
}

Tensor maxUnpool(const Tensor& input, const Tensor& positions, llvm::ArrayRef<Size> extents) {
  const int64_t places = std::ssize(extents);
  const Tensor values = flatten(input, -places, -1);
  const Tensor index = checkedIndex(flatten(positions, -places, -1), product(extents));
  const Tensor zeros =
      constant(input.builder(), values.type().with(shapeWith(values, -1, product(extents))), 0);
  return unflatten(scatterAlong(zeros, index, values, -1, std::nullopt), -1, extents);
}

Tensor averagePool(const Tensor& input, const PoolWindow& window, bool countsPadding,
                   const Tensor& divisor) {
  const int64_t places = window.places();
  const Tensor x = channelsLast(input, places);
  const Tensor all = windowsOver(x, window, 0, 0);
  auto finish = [&](const Tensor& y) { return channelsFirst(castLike(y, x), places); };
  if (divisor) return finish(sum(all, -1) / divisor);
  if (!window.overhangs && (countsPadding || window.padding == Axes(places, 0)))
    return finish(mean(all, -1));

  Shape shape(x.shape().take_back(places + 1));
  shape.back() = 1;
  const Tensor counted =
      windowsOver(constant(x.builder(), x.type().with(shape), 1), window, countsPadding ? 1 : 0, 0);
  return finish(sum(all, -1) / sum(counted, -1));
}

Tensor globalAveragePool(const Tensor& x, int64_t places) {
  const Axes axes = axisRange(-places - 1, -1);
  const Tensor y = channelsLast(x, places);
  return channelsFirst(keepAxes(mean(y, axes), y, axes), places);
}

Tensor adaptiveAveragePool(const Tensor& input, llvm::ArrayRef<Size> counts) {
  const int64_t places = std::ssize(counts);
  Tensor x = channelsLast(input, places);
  for (int64_t i = 0; i < places; ++i) {
    const int64_t axis = x.rank() - 1 - places + i;
    if (const std::optional<Size> length = exactDiv(x.dim(axis), counts[i])) {
      if (*length != 1) x = mean(unflatten(x, axis, {counts[i], *length}), axis + 1);
      continue;
    }
    const Bins bins(input.builder(), x.dim(axis), counts[i]);
    const Tensor members = select(less(bins.members, bins.end), bins.members, -1);
    x = sum(gather(x, members, axis), axis + 1) /
        alongAxis(cast(bins.length, x.element()), x, axis);
  }
  return channelsFirst(x, places);
}

Tensor toPatches(const Tensor& input, const PoolWindow& window) {
  const Tensor all = windowsOver(channelsLast(input, 2), window, 0, 0);
  return swapAxes(flatten(flatten(all, -2, -1), -3, -2), -2, -1);
}

Tensor fromPatches(const Tensor& input, const PoolWindow& window, llvm::ArrayRef<Size> extents) {
  Shape padded;
  Shape counts;
  for (int64_t i = 0; i < 2; ++i) {
    padded.push_back(extents[i] + 2 * window.padding[i]);
    counts.push_back(floorDiv(padded[i] - window.span(i), window.strides[i]) + 1);
  }
  Tensor x = swapAxes(input, -2, -1);
  const Size channels = floorDiv(x.dim(-1), window.sizes[0] * window.sizes[1]);
  x = unflatten(unflatten(x, -2, counts), -1, {channels, window.sizes[0], window.sizes[1]});
  for (int64_t i = 1; i >= 0; --i) {
    const int64_t axis = input.rank() - 2 + i;
    x = fold(x, axis, padded[i], window.strides[i], window.dilations[i]);
    x = slice(x, axis, window.padding[i], extents[i]);
  }
  return channelsFirst(x, 2);
}

}  // namespace lockstep
