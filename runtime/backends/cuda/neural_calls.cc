// This is the one file that includes cuDNN's front end, which is slow to compile.

#include "runtime/backends/cuda/neural_calls.h"

#include <cudnn_frontend.h>
#include <bit>
#include <mutex>
#include <numeric>
#include "runtime/backends/cuda/workspace.h"
#include "runtime/base/text.h"

// The front end looks up cuDNN's functions here.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace lockstep::runtime::cuda {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using Longs = std::vector<int64_t>;

absl::Status StatusOf(fe::error_t error) {
  return error.is_good() ? absl::OkStatus() : absl::UnimplementedError(error.get_message());
}

struct Extent {
  Longs shape, strides;
};

// cuDNN lists axes in PyTorch's order whatever their order in memory. `places` says which of those
// each axis of the dense tensor `shape` is.
Extent Dense(const Longs& shape, const Longs& places) {
  Extent extent{Longs(shape.size()), Longs(shape.size())};
  int64_t stride = 1;
  for (auto axis = std::ssize(shape) - 1; axis >= 0; stride *= shape[axis--]) {
    extent.shape[places[axis]] = shape[axis];
    extent.strides[places[axis]] = stride;
  }
  return extent;
}

// A graph whose tensors are numbered from 1, in the order of LibraryCall::Run.
class GraphCall final : public QueuedCall {
 public:
  GraphCall(WorkQueue& queue, cudnnHandle_t handle, int architecture, plan::DType dtype,
            int64_t workspace)
      : QueuedCall(queue, workspace), handle_(handle) {
    graph_
        .set_io_data_type(dtype == plan::DType::F32   ? fe::DataType_t::FLOAT
                          : dtype == plan::DType::F16 ? fe::DataType_t::HALF
                                                      : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT)
        .set_sm_version(architecture);
  }

  fe::graph::Graph& graph() { return graph_; }

  Tensor Operand(const Extent& extent) {
    return graph_.tensor(fe::graph::Tensor_attributes()
                             .set_dim(extent.shape)
                             .set_stride(extent.strides)
                             .set_uid(++tensors_));
  }

  void Result(const Tensor& tensor, const Extent& extent) {
    tensor->set_output(true).set_dim(extent.shape).set_stride(extent.strides).set_uid(++tensors_);
  }

  absl::Status Build(const std::vector<fe::NumericalNote_t>& unwanted) {
    LOCKSTEP_RETURN_IF_ERROR(StatusOf(graph_.validate()));
    LOCKSTEP_RETURN_IF_ERROR(StatusOf(graph_.build_operation_graph(handle_)));
    LOCKSTEP_RETURN_IF_ERROR(
        StatusOf(graph_.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK})));
    graph_.deselect_numeric_notes(unwanted).deselect_workspace_greater_than(workspace_bytes());
    LOCKSTEP_RETURN_IF_ERROR(StatusOf(graph_.check_support()));
    LOCKSTEP_RETURN_IF_ERROR(StatusOf(graph_.build_plans()));
    LOCKSTEP_RETURN_IF_ERROR(StatusOf(graph_.get_plan_name(engine_)));
    if (graph_.get_workspace_size() <= workspace_bytes()) return absl::OkStatus();
    return absl::UnimplementedError("it wants " + FormatBytes(graph_.get_workspace_size()) +
                                    " of workspace");
  }

  [[nodiscard]] std::string_view algorithm() const override { return engine_; }

  absl::Status Issue(std::span<const CUdeviceptr> tensors, void* workspace) override {
    std::unordered_map<int64_t, void*> addresses;
    for (int64_t i = 0; i < std::ssize(tensors); ++i)
      addresses[i + 1] = std::bit_cast<void*>(tensors[i]);
    return WithContext("cuDNN failed", StatusOf(graph_.execute(handle_, addresses, workspace)));
  }

 private:
  cudnnHandle_t handle_;
  fe::graph::Graph graph_;
  int64_t tensors_ = 0;
  std::string engine_;
};

template <typename Attributes>
Attributes WindowOf(const ConvolutionShape& shape) {
  // One spatial axis becomes the second of two.
  const auto spatial = [](const Dims& values, int64_t neutral) {
    return values.size() == 1 ? Longs{neutral, values[0]} : Longs(values.begin(), values.end());
  };
  return Attributes()
      .set_padding(spatial(shape.padding, 0))
      .set_stride(spatial(shape.strides, 1))
      .set_dilation(spatial(shape.dilations, 1))
      .set_convolution_mode(fe::ConvolutionMode_t::CROSS_CORRELATION);
}

// `dims` lie in this order in memory, and have their channels last or else second.
Extent ImageOf(const Dims& dims, bool channels_last) {
  Longs shape(dims.begin(), dims.end());
  if (shape.size() == 3) shape.insert(shape.begin() + (channels_last ? 1 : 2), 1);
  Longs places(shape.size());
  std::iota(places.begin(), places.end(), 0);
  if (channels_last) std::rotate(places.begin() + 1, places.begin() + 2, places.end());
  return Dense(shape, places);
}

void AddConvolution(GraphCall& call, const ConvolutionShape& shape) {
  Dims stored = shape.filter;
  if (shape.filter_channels_last) std::rotate(stored.begin() + 1, stored.begin() + 2, stored.end());
  std::array extents = {ImageOf(shape.input, true), ImageOf(stored, shape.filter_channels_last),
                        ImageOf(shape.output, true)};
  ToCallOrder(shape.kind, std::span<Extent>(extents));
  const Tensor first = call.Operand(extents[0]);
  const Tensor second = call.Operand(extents[1]);
  fe::graph::Graph& graph = call.graph();
  using Kind = plan::ConvolutionKind;
  call.Result(
      shape.kind == Kind::Forward
          ? graph.conv_fprop(first, second, WindowOf<fe::graph::Conv_fprop_attributes>(shape))
      : shape.kind == Kind::InputGradient
          ? graph.conv_dgrad(second, first, WindowOf<fe::graph::Conv_dgrad_attributes>(shape))
          : graph.conv_wgrad(second, first, WindowOf<fe::graph::Conv_wgrad_attributes>(shape)),
      extents[2]);
}

void AddAttention(GraphCall& call, const AttentionShape& shape) {
  const auto dense = [&](int64_t places) {
    return Dense({shape.batch, places, shape.heads, shape.width}, {0, 2, 1, 3});
  };
  const auto strided = [&](int64_t places, const Dims& strides) {
    Extent extent = dense(places);
    for (const auto& [axis, ours] : {std::pair(0, 0), std::pair(1, 2), std::pair(2, 1)}) {
      if (extent.shape[axis] > 1) extent.strides[axis] = strides[ours];
    }
    return call.Operand(extent);
  };
  const Tensor query = strided(shape.queries, shape.query_strides);
  const Tensor key = strided(shape.keys, shape.key_strides);
  const Tensor value = strided(shape.keys, shape.value_strides);
  const Tensor bias =
      shape.bias_batch == 0
          ? nullptr
          : call.Operand(Dense({shape.bias_batch, shape.bias_heads, shape.queries, shape.keys},
                               {0, 1, 2, 3}));
  const Extent statistics = Dense({shape.batch, shape.heads, shape.queries, 1}, {0, 1, 2, 3});
  const auto common = [&](auto attributes) {
    attributes.set_attn_scale(shape.scale).set_causal_mask(shape.causal);
    if (bias != nullptr) attributes.set_bias(bias);
    return attributes;
  };
  if (!shape.gradient) {
    const auto [out, logarithms] =
        call.graph().sdpa(query, key, value,
                          common(fe::graph::SDPA_attributes())
                              .set_generate_stats(true)
                              .set_implementation(fe::AttentionImplementation_t::COMPOSITE));
    call.Result(out, dense(shape.queries));
    call.Result(logarithms, statistics);
    logarithms->set_data_type(fe::DataType_t::FLOAT);
    return;
  }
  const Tensor out = call.Operand(dense(shape.queries));
  const Tensor logarithms = call.Operand(statistics);
  logarithms->set_data_type(fe::DataType_t::FLOAT);
  const Tensor gradient = call.Operand(dense(shape.queries));
  const auto results = call.graph().sdpa_backward(
      query, key, value, out, gradient, logarithms,
      common(fe::graph::SDPA_backward_attributes()).set_deterministic_algorithm(true));
  for (size_t i = 0; i < results.size(); ++i)
    call.Result(results[i], dense(i == 0 ? shape.queries : shape.keys));
}

}  // namespace

absl::StatusOr<NeuralCalls> NeuralCalls::Create(const Gpu& gpu, WorkQueue& queue) {
  LOCKSTEP_ASSIGN_OR_RETURN(const Cudnn* cudnn, OpenCudnn());
  static std::once_flag told;
  std::call_once(told, [&] { fe::cudnn_dlhandle = cudnn->handle; });
  cudnnHandle_t handle = nullptr;
  LOCKSTEP_CUDA(*cudnn, cudnnCreate, &handle);
  NeuralCalls calls(gpu.facts().architecture, queue, gpu.Own(handle, cudnn->cudnnDestroy));
  LOCKSTEP_CUDA(*cudnn, cudnnSetStream, handle, queue.stream());
  return calls;
}

absl::StatusOr<std::shared_ptr<LibraryCall>> NeuralCalls::Prepare(
    const ConvolutionShape& shape) const {
  using Note = fe::NumericalNote_t;
  std::vector unwanted = {Note::NONDETERMINISTIC, Note::DOWN_CONVERT_INPUTS,
                          Note::REDUCED_PRECISION_REDUCTION};
  if (shape.dtype == plan::DType::F32 && !shape.tf32) unwanted.push_back(Note::TENSOR_CORE);
  auto call = std::make_shared<GraphCall>(*queue_, handle_.get(), architecture_, shape.dtype,
                                          CudaWorkspace(shape));
  AddConvolution(*call, shape);
  LOCKSTEP_RETURN_IF_ERROR(
      WithContext(absl::StrCat("cuDNN cannot convolve ", FormatShape(shape.input), " with ",
                               FormatShape(shape.filter)),
                  call->Build(unwanted)));
  return call;
}

absl::StatusOr<std::shared_ptr<LibraryCall>> NeuralCalls::Prepare(
    const AttentionShape& shape) const {
  auto call = std::make_shared<GraphCall>(*queue_, handle_.get(), architecture_, shape.dtype,
                                          CudaWorkspace(shape));
  AddAttention(*call, shape);
  if (const absl::Status built = call->Build({}); !built.ok()) {
    return absl::UnimplementedError(absl::StrCat("cuDNN cannot fuse this attention (",
                                                 built.message(),
                                                 "); compile with --attention generated"));
  }
  return call;
}

}  // namespace lockstep::runtime::cuda
