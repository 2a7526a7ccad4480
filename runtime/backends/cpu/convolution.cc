#include "runtime/backends/cpu/convolution.h"

#include <algorithm>
#include <array>
#include <optional>

#include "runtime/backends/cpu/parallel.h"
#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

using Kind = plan::ConvolutionKind;
using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
using Type = dnnl::memory::data_type;

Type OperandType(const ConvolutionShape& shape) {
  return shape.dtype == plan::DType::BF16 ? Type::bf16 : Type::f32;
}

// oneDNN lists the channels second, wherever they lie in memory.
Layout ActivationLayout(const Dims& shape, Type type) {
  dnnl::memory::dims dims = {shape.front(), shape.back()};
  dims.insert(dims.end(), shape.begin() + 1, shape.end() - 1);
  constexpr std::array kChannelsLast = {Tag::nwc, Tag::nhwc, Tag::ndhwc};
  return {dims, type, kChannelsLast[shape.size() - 3]};
}

Layout PlainFilterLayout(const ConvolutionShape& shape, Type type) {
  dnnl::memory::dims dims(shape.filter.begin(), shape.filter.end());
  if (shape.groups > 1) {
    dims[0] /= shape.groups;
    dims.insert(dims.begin(), shape.groups);
  }
  if (shape.filter_channels_last) {
    constexpr std::array kWhole = {Tag::owi, Tag::ohwi, Tag::odhwi};
    constexpr std::array kGrouped = {Tag::gowi, Tag::gohwi, Tag::godhwi};
    return {dims, type, (shape.groups > 1 ? kGrouped : kWhole)[shape.strides.size() - 1]};
  }
  constexpr std::array kRowMajor = {Tag::abc, Tag::abcd, Tag::abcde, Tag::abcdef};
  return {dims, type, kRowMajor[dims.size() - 3]};
}

struct Choice {
  BoundPrimitive primitive;  // takes the two operands, then the result
  Layout filter;
};

Choice ChoosePrimitive(const dnnl::engine& engine, const ConvolutionShape& shape, bool wide) {
  const Type type = OperandType(shape);
  const Layout input = ActivationLayout(shape.input, type);
  const Layout output = ActivationLayout(shape.output, type);
  const Layout any_filter(PlainFilterLayout(shape, type).get_dims(), type, Tag::any);
  const dnnl::memory::dims strides(shape.strides.begin(), shape.strides.end());
  const dnnl::memory::dims padding(shape.padding.begin(), shape.padding.end());

  dnnl::memory::dims gaps;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    gaps.push_back(shape.dilations[axis] - 1);
  }

  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  const dnnl::primitive_attr attributes = StrictAttributes();
  const dnnl::convolution_forward::primitive_desc forward(
      engine, dnnl::prop_kind::forward_training, kDirect, input, any_filter, output, strides, gaps,
      padding, padding, attributes);
  if (shape.kind == Kind::Forward) {
    const Layout filter = forward.weights_desc();
    return {{forward, {{DNNL_ARG_SRC, input}, {DNNL_ARG_WEIGHTS, filter}, {DNNL_ARG_DST, output}}},
            filter};
  }
  if (shape.kind == Kind::InputGradient) {
    const dnnl::convolution_backward_data::primitive_desc backward(
        engine, kDirect, input, any_filter, output, strides, gaps, padding, padding, forward,
        attributes);
    const Layout filter = backward.weights_desc();
    return {{backward,
             {{DNNL_ARG_WEIGHTS, filter}, {DNNL_ARG_DIFF_DST, output}, {DNNL_ARG_DIFF_SRC, input}}},
            filter};
  }
  const Layout any_gradient(any_filter.get_dims(), wide ? Type::f32 : type, Tag::any);
  const dnnl::convolution_backward_weights::primitive_desc backward(
      engine, kDirect, input, any_gradient, output, strides, gaps, padding, padding, forward,
      attributes);
  const Layout filter = backward.diff_weights_desc();
  return {{backward,
           {{DNNL_ARG_SRC, input}, {DNNL_ARG_DIFF_DST, output}, {DNNL_ARG_DIFF_WEIGHTS, filter}}},
          filter};
}

// The workspace is the reordered filter, then a scratchpad that the two primitives use in turn.
class Convolution final : public LibraryCall {
 public:
  Convolution(const OneDnn& library, const ConvolutionShape& shape, Choice choice)
      : library_(library), kind_(shape.kind), primitive_(std::move(choice.primitive)) {
    Layout from = PlainFilterLayout(shape, choice.filter.get_data_type());
    Layout to = choice.filter;
    if (from == to) return;
    filter_bytes_ = WorkspacePart(to);
    if (kind_ == Kind::FilterGradient) std::swap(from, to);
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    reorder_ = BoundPrimitive(
        dnnl::reorder::primitive_desc(library.engine, from, library.engine, to, attributes),
        {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  }

  [[nodiscard]] int64_t workspace_bytes() const override {
    return filter_bytes_ +
           std::max(primitive_.scratchpad_bytes(), reorder_ ? reorder_->scratchpad_bytes() : 0);
  }

  [[nodiscard]] std::string_view algorithm() const override { return primitive_.algorithm(); }

  absl::Status Run(std::span<std::byte* const> tensors, std::byte* workspace) override {
    const std::byte* first = tensors[0];
    const std::byte* second = tensors[1];
    std::byte* result = tensors[2];
    return CatchExceptions([&] {
      const LibraryThreads threads(library_.threads);
      const dnnl::stream& stream = library_.stream;
      std::byte* scratchpad = workspace + filter_bytes_;
      if (!reorder_) {
        primitive_.Run(stream, {first, second, result}, scratchpad);
      } else if (kind_ == Kind::FilterGradient) {
        primitive_.Run(stream, {first, second, workspace}, scratchpad);
        reorder_->Run(stream, {workspace, result}, scratchpad);
      } else {
        const std::byte*& filter = kind_ == Kind::Forward ? second : first;
        reorder_->Run(stream, {filter, workspace}, scratchpad);
        filter = workspace;
        primitive_.Run(stream, {first, second, result}, scratchpad);
      }
      return absl::OkStatus();
    });
  }

 private:
  const OneDnn& library_;
  const Kind kind_;
  BoundPrimitive primitive_;
  std::optional<BoundPrimitive> reorder_;
  int64_t filter_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::shared_ptr<LibraryCall>> PrepareConvolution(const OneDnn& library,
                                                                const ConvolutionShape& shape,
                                                                bool wide) {
  return CatchExceptions([&]() -> absl::StatusOr<std::shared_ptr<LibraryCall>> {
    const LibraryThreads threads(library.threads);
    return std::make_shared<Convolution>(library, shape,
                                         ChoosePrimitive(library.engine, shape, wide));
  });
}

}  // namespace lockstep::runtime
