// Pools, and the other ops on sliding windows.
//
// Pools work channels-last, as convolutions do. Their `places` spatial axes are then those just
// before the last, with or without a batch axis in front.

#include "compiler/import/arithmetic.h"
#include "compiler/import/axes.h"
#include "compiler/import/op_table.h"
#include "ops/generators.h"
#include "ops/indexing.h"
#include "ops/padding.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep::pt2 {
namespace {

Tensor channelsLast(const Tensor& x, int64_t places) { return moveAxis(x, -places - 1, -1); }
Tensor channelsFirst(const Tensor& x, int64_t places) { return moveAxis(x, -1, -places - 1); }

// The position of each element among the spatial axes alone.
Tensor positions(const Tensor& x, int64_t places) {
  Shape shape(x.shape().take_back(places + 1));
  shape.back() = 1;
  return broadcastTo(reshape(iota(x.builder(), product(shape)), shape), x.shape());
}

// PyTorch pools no empty axis, even one that padding would fill.
Tensor pooledInput(Call& c, int64_t places) {
  requireElements(c.context(), c.self(), axisRange(-places, 0), "a pool");
  return channelsLast(c.self(), places);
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
  return {channelsFirst(best, places), channelsFirst(position, places)};
}

// ---------------------------------------------------------------------------------- fixed pools

struct Window {
  Window(Call& c, int64_t places, llvm::ArrayRef<int64_t> defaultStride = {})
      : places(places),
        sizes(c.integers("kernel_size", places)),
        strides(c.integers("stride", places, defaultStride.empty() ? sizes : defaultStride)),
        padding(c.integers("padding", places, 0)),
        dilations(c.integers("dilation", places, 1)),
        overhangs(c.flag("ceil_mode")) {}

  int64_t span(int64_t i) const { return (sizes[i] - 1) * dilations[i] + 1; }

  // The windows of a channels-last tensor, along a new last axis. `inner` fills the padding, and
  // `outer` what a last window covers beyond that.
  Tensor over(const Tensor& x, double inner, double outer) const {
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
      if (overhangs && span(i) < padding[i] + strides[i]) {
        const Size starts = ceilDiv(x.dim(first + i) + padding[i], strides[i]);
        y = slice(y, first + i, 0, min(y.dim(first + i), starts));
      }
    }
    return flatten(y, -places, -1);
  }

  int64_t places;
  Axes sizes, strides, padding, dilations;
  bool overhangs;
};

// As in F.avg_pool2d(x, x.shape[2:]).
bool coversAll(Call& c, int64_t places) {
  const Shape sizes = c.sizes("kernel_size");
  return c.self().shape().take_back(places) == llvm::ArrayRef(sizes) &&
         c.integers("padding", places, 0) == Axes(places, 0) &&
         c.integers("dilation", places, 1) == Axes(places, 1) && !c.has("divisor_override");
}

Tensor globalAverage(const Tensor& x, int64_t places) {
  const Axes axes = axisRange(-places - 1, -1);
  const Tensor y = channelsLast(x, places);
  return channelsFirst(keepAxes(mean(y, axes), y, axes), places);
}

Tensors globalMax(Call& c, int64_t places) {
  const Tensor x = flatten(pooledInput(c, places), -places - 1, -2);
  const Extreme best = firstExtreme(x, Reduction::Max, -2);
  const Tensor lastNan =
      reduce(select(isNan(x), iota(c.builder(), x.shape(), -2), 0), Reduction::Max, -2);
  const Axes axes = axisRange(-places, 0);
  return {keepAxes(best.value, c.self(), axes),
          keepAxes(maximum(best.index, lastNan), c.self(), axes)};
}

Tensors maxPool(Call& c, int64_t places) {
  if (coversAll(c, places)) return globalMax(c, places);
  const Window window(c, places);
  Tensors results = largest(pooledInput(c, places), places, [&](const Tensor& x, double fill) {
    return window.over(x, fill, fill);
  });
  if (places == 1) results[0] = c.withUnsureLayout(results[0]);
  return results;
}

Tensor averagePool(Call& c, int64_t places) {
  if (coversAll(c, places)) return globalAverage(c.self(), places);
  const Window window(c, places);
  const Tensor x = pooledInput(c, places);
  for (int64_t i = 0; places == 3 && i < places; ++i) {
    c.context().require(lessEqual(window.sizes[i], c.self().dim(i - places)),
                        "the kernel of avg_pool3d must fit in its input without the padding");
  }
  const Tensor all = window.over(x, 0, 0);
  const bool countsPadding = c.flag("count_include_pad", true);
  if (c.has("divisor_override")) {
    return channelsFirst(sum(all, -1) / c.operand("divisor_override"), places);
  }
  if (!window.overhangs && (countsPadding || window.padding == Axes(places, 0))) {
    return channelsFirst(mean(all, -1), places);
  }
  Shape shape(x.shape().take_back(places + 1));
  shape.back() = 1;
  const Tensor counted =
      window.over(constant(c.builder(), c.resultType(shape), 1), countsPadding ? 1 : 0, 0);
  return channelsFirst(sum(all, -1) / sum(counted, -1), places);
}

// ------------------------------------------------------------------------------- adaptive pools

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

Shape outputSizes(Call& c, int64_t places) {
  Shape sizes = c.sizes("output_size");
  if (sizes.size() == 1) sizes = Shape(places, sizes[0]);
  expect(std::ssize(sizes) == places, "there must be an output size for each axis");
  return sizes;
}

Tensor adaptiveAverage(Call& c, int64_t places) {
  const Shape counts = outputSizes(c, places);
  if (product(counts) == 1) return globalAverage(c.self(), places);
  Tensor x = pooledInput(c, places);
  for (int64_t i = 0; i < places; ++i) {
    const int64_t axis = x.rank() - 1 - places + i;
    if (const std::optional<Size> length = exactDiv(x.dim(axis), counts[i])) {
      if (*length != 1) x = mean(unflatten(x, axis, {counts[i], *length}), axis + 1);
      continue;
    }
    const Bins bins(c.builder(), x.dim(axis), counts[i]);
    const Tensor members = select(less(bins.members, bins.end), bins.members, -1);
    x = sum(gather(x, members, axis), axis + 1) /
        alongAxis(cast(bins.length, x.element()), x, axis);
  }
  return channelsFirst(x, places);
}

Tensors adaptiveMax(Call& c, int64_t places) {
  const Shape counts = outputSizes(c, places);
  if (product(counts) == 1) return globalMax(c, places);
  return largest(pooledInput(c, places), places, [&](Tensor x, double) {
    const int64_t first = x.axis(-places - 1);
    for (int64_t i = 0; i < places; ++i) {
      // A short bin repeats its last member, which cannot change the first largest.
      const Bins bins(c.builder(), x.dim(first + i), counts[i]);
      x = moveAxis(gather(x, minimum(bins.members, bins.end - 1), first + i), first + i + 1, -1);
    }
    return flatten(x, -places, -1);
  });
}

Tensor maxUnpool(Call& c, int64_t places) {
  const Shape extents = outputSizes(c, places);
  const Tensor values = flatten(c.self(), -places, -1);
  const Tensor index = checkedIndex(flatten(c.tensor("indices"), -places, -1), product(extents));
  const Tensor zeros =
      constant(c.builder(), c.resultType(shapeWith(values, -1, product(extents))), 0);
  return unflatten(scatterAlong(zeros, index, values, -1, std::nullopt), -1, extents);
}

// -------------------------------------------------------------------------------------- patches

// [..., channels, height, width] to [..., channels * window, patches].
Tensor toPatches(Call& c) {
  const Tensor all = Window(c, 2, 1).over(channelsLast(c.self(), 2), 0, 0);
  return swapAxes(flatten(flatten(all, -2, -1), -3, -2), -2, -1);
}

// Its transpose.
Tensor fromPatches(Call& c) {
  const Window window(c, 2, 1);
  const Shape extents = outputSizes(c, 2);
  Shape padded;
  Shape counts;
  for (int64_t i = 0; i < 2; ++i) {
    padded.push_back(extents[i] + 2 * window.padding[i]);
    counts.push_back(floorDiv(padded[i] - window.span(i), window.strides[i]) + 1);
  }
  Tensor x = swapAxes(c.self(), -2, -1);
  const Size channels = floorDiv(x.dim(-1), window.sizes[0] * window.sizes[1]);
  x = unflatten(unflatten(x, -2, counts), -1, {channels, window.sizes[0], window.sizes[1]});
  for (int64_t i = 1; i >= 0; --i) {
    const int64_t axis = c.self().rank() - 2 + i;
    x = fold(x, axis, padded[i], window.strides[i], window.dilations[i]);
    x = slice(x, axis, window.padding[i], extents[i]);
  }
  return channelsFirst(x, 2);
}

}  // namespace

void addPoolingRules(OpTable& table) {
  for (int64_t places = 1; places <= 3; ++places) {
    const std::string d = std::to_string(places) + "d";
    auto maximum = [places](Call& c) { return maxPool(c, places); };
    auto adaptive = [places](Call& c) { return adaptiveAverage(c, places); };
    table.add("max_pool" + d, maximum);
    table.add("max_pool" + d + "_with_indices", maximum);
    table.add("avg_pool" + d, [places](Call& c) { return averagePool(c, places); });
    table.add("adaptive_avg_pool" + d, adaptive);
    table.add("adaptive_max_pool" + d, [places](Call& c) { return adaptiveMax(c, places); });
    if (places == 1) continue;
    table.add("_adaptive_avg_pool" + d, adaptive);
    table.add("max_unpool" + d,
              [places](Call& c) { return c.withUnsureLayout(maxUnpool(c, places)); });
  }
  table.add("im2col", toPatches);
  table.add("col2im", fromPatches);
}

}  // namespace lockstep::pt2
