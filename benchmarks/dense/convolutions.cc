// Convolutions of channels-last activations with PyTorch's filters. Of the libraries only oneDNN
// has convolutions, but a pointwise one is a product for all.

#include "absl/strings/str_format.h"
#include "benchmarks/dense/onednn.h"
#include "benchmarks/dense/operations.h"

namespace lockstep::benchmarks {
namespace {

using runtime::ConvolutionShape;

// Those of the input, the filter and the output.
using Layouts = std::array<Layout, 3>;

ConvolutionShape ShapeOf(const Convolution& c, Direction direction) {
  const int64_t padding = (c.window - 1) / 2;
  const int64_t side = (c.side + 2 * padding - c.window) / c.stride + 1;
  return {.kind = direction,
          .input = {c.batch, c.side, c.side, c.in},
          .filter = {c.out, c.in / c.groups, c.window, c.window},
          .output = {c.batch, side, side, c.out},
          .strides = {c.stride, c.stride},
          .padding = {padding, padding},
          .dilations = {1, 1},
          .groups = c.groups};
}

Layouts LayoutsOf(const ConvolutionShape& s, Tag activations, bool any_filter) {
  const auto image = [&](const runtime::Dims& d) {
    return Layout({d[0], d[3], d[1], d[2]}, kFloat, activations);
  };
  dnnl::memory::dims filter(s.filter.begin(), s.filter.end());
  if (s.groups > 1) {
    filter[0] /= s.groups;
    filter.insert(filter.begin(), s.groups);
  }
  const Tag plain = s.groups > 1 ? Tag::goihw : Tag::oihw;
  return {image(s.input), Layout(filter, kFloat, any_filter ? Tag::any : plain), image(s.output)};
}

// Replaces `layouts` by those that oneDNN chooses.
Primitive ChoosePrimitive(const ConvolutionShape& s, Layouts& layouts, Arena& arena) {
  constexpr auto kAlgorithm = dnnl::algorithm::convolution_auto;
  const auto [input, filter, output] = layouts;
  const dnnl::memory::dims strides(s.strides.begin(), s.strides.end());
  const dnnl::memory::dims padding(s.padding.begin(), s.padding.end());
  const dnnl::convolution_forward::primitive_desc forward(
      Engine(), dnnl::prop_kind::forward_training, kAlgorithm, input, filter, output, strides,
      padding, padding, Attributes());
  if (s.kind == Direction::Forward) {
    layouts = {forward.src_desc(), forward.weights_desc(), forward.dst_desc()};
    return {forward, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST}, arena};
  }
  if (s.kind == Direction::InputGradient) {
    const dnnl::convolution_backward_data::primitive_desc backward(Engine(), kAlgorithm, input,
                                                                   filter, output, strides, padding,
                                                                   padding, forward, Attributes());
    layouts = {backward.diff_src_desc(), backward.weights_desc(), backward.diff_dst_desc()};
    return {backward, {DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_SRC}, arena};
  }
  const dnnl::convolution_backward_weights::primitive_desc backward(
      Engine(), kAlgorithm, input, filter, output, strides, padding, padding, forward,
      Attributes());
  layouts = {backward.src_desc(), backward.diff_weights_desc(), backward.diff_dst_desc()};
  return {backward, {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS}, arena};
}

// With Tag::any, oneDNN may choose blocked activations, and pays for their reorders too.
void EnterOneDnn(const ConvolutionShape& s, Tag activations, Arena& arena, Comparison& comparison) {
  Layouts given = LayoutsOf(s, Tag::nhwc, false);
  Layouts chosen = LayoutsOf(s, activations, true);
  const Primitive primitive = ChoosePrimitive(s, chosen, arena);
  const bool blocked = chosen[0] != given[0] || chosen[2] != given[2];
  if (activations == Tag::any && !blocked) return;
  // Alone, the primitive takes the plain filter's memory for its own layout, which must fit.
  if (!blocked && chosen[1].get_size() == given[1].get_size()) {
    comparison.contenders.push_back({kOneDnnAlone, primitive.name(),
                                     [primitive](Addresses t) { primitive({t[0], t[1], t[2]}); }});
  }
  runtime::ToCallOrder(s.kind, std::span<Layout>(given));
  runtime::ToCallOrder(s.kind, std::span<Layout>(chosen));
  std::array<std::optional<Primitive>, 3> reorders;
  std::array<float*, 3> copies{};
  for (size_t i = 0; i < 3; ++i) {
    if (chosen[i] == given[i]) continue;
    reorders[i] = i < 2 ? Reorder(given[i], chosen[i], arena) : Reorder(chosen[i], given[i], arena);
    copies[i] = arena.Bytes(chosen[i].get_size());
  }
  comparison.contenders.push_back({kOneDnn, primitive.name() + (blocked ? ", blocked" : ""),
                                   [primitive, reorders, copies](Addresses t) {
                                     const auto at = [&](size_t i) {
                                       return reorders[i] ? copies[i] : t[i];
                                     };
                                     for (size_t i = 0; i < 2; ++i) {
                                       if (reorders[i]) (*reorders[i])({t[i], copies[i]});
                                     }
                                     primitive({at(0), at(1), at(2)});
                                     if (reorders[2]) (*reorders[2])({copies[2], t[2]});
                                   }});
}

Product PointwiseProduct(const Convolution& c, Direction direction) {
  const int64_t pixels = c.batch * c.side * c.side;
  if (direction == Direction::Forward) return {pixels, c.out, c.in, {c.in, 1}, {1, c.in}, c.out};
  if (direction == Direction::InputGradient)
    return {pixels, c.in, c.out, {c.out, 1}, {c.in, 1}, c.in};
  return {c.out, c.in, pixels, {1, c.out}, {c.in, 1}, c.in};
}

}  // namespace

Comparison CompareConvolution(Bench& bench, PrepareConvolution prepare, const Convolution& layer,
                              Direction direction) {
  using runtime::ElementsOf;
  const ConvolutionShape s = ShapeOf(layer, direction);
  Arena& arena = bench.arena;
  Comparison comparison = {
      absl::StrFormat("%d×%d², %d→%d, %d×%d/%d", layer.batch, layer.side, layer.in, layer.out,
                      layer.window, layer.window, layer.stride),
      2.0 * ElementsOf(s.output) * ElementsOf(s.filter) / layer.out,
      {{RandomFloats(arena, ElementsOf(s.input), 1), direction == Direction::FilterGradient},
       {RandomFloats(arena, ElementsOf(s.filter), 2), true},
       {RandomFloats(arena, ElementsOf(s.output), 3)}}};
  runtime::ToCallOrder(direction, std::span(comparison.tensors));
  comparison.tensors.back().result = true;
  comparison.contenders.push_back(Ours(prepare(bench.team, s), arena));
  for (const Tag activations : {Tag::nhwc, Tag::any})
    EnterOneDnn(s, activations, arena, comparison);
  if (layer.window == 1 && layer.stride == 1 && layer.groups == 1) {
    EnterProducts(bench, PointwiseProduct(layer, direction), kWaysForNewWeights,
                  direction != Direction::Forward, comparison);
  }
  return comparison;
}

}  // namespace lockstep::benchmarks
