#include "runtime/backends/cpu/bfloat16.h"

#include <algorithm>
#include <vector>

#include "absl/strings/match.h"
#include "runtime/backends/cpu/convolution.h"
#include "runtime/backends/cpu/long_sums.h"
#include "runtime/backends/cpu/parallel.h"
#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

using Layout = dnnl::memory::desc;
using Prepared = absl::StatusOr<std::shared_ptr<LibraryCall>>;

constexpr auto kBFloat16 = dnnl::memory::data_type::bf16;

// With fewer elements than this, starting the other threads costs more than it saves.
constexpr int64_t kParallelElements = 65'536;

// oneDNN takes no stride of 0. It broadcasts a batch axis of extent 1 instead, and it reads the
// strides of such axes too, so they get the ones that a dense tensor would have.
Layout OperandLayout(const Dims& batch, int64_t rows, int64_t columns, const Dims& strides) {
  int64_t row = strides[batch.size()];
  int64_t column = strides.back();
  if (columns == 1) column = 1;
  if (rows == 1) row = column == 1 ? columns : 1;
  dnnl::memory::dims extents = {rows, columns};
  dnnl::memory::dims steps = {row, column};
  int64_t span = std::max(rows * row, columns * column);
  for (size_t axis = batch.size(); axis-- > 0;) {
    if (batch[axis] == 1) continue;
    const bool shared = strides[axis] == 0;
    extents.insert(extents.begin(), shared ? 1 : batch[axis]);
    steps.insert(steps.begin(), shared ? span : strides[axis]);
    span = std::max(span, extents.front() * steps.front());
  }
  return {extents, kBFloat16, steps};
}

Layout DenseLayout(const dnnl::memory::dims& extents, dnnl::memory::data_type type) {
  return {extents, type, /*strides=*/dnnl::memory::dims{}};
}

// The primitive takes a, b, any bias, and then the result, which is float32 if it is `wide`.
BoundPrimitive ChoosePrimitive(const dnnl::engine& engine, const MatMulShape& shape, bool wide) {
  const Layout a = OperandLayout(shape.batch, shape.m, shape.k, shape.a_strides);
  const Layout b = OperandLayout(shape.batch, shape.k, shape.n, shape.b_strides);
  dnnl::memory::dims extents(shape.batch.begin(), shape.batch.end());
  std::erase(extents, 1);
  extents.insert(extents.end(), {shape.m, shape.n});
  const Layout out = DenseLayout(extents, wide ? dnnl::memory::data_type::f32 : kBFloat16);
  if (!shape.bias) {
    return {dnnl::matmul::primitive_desc(engine, a, b, out, StrictAttributes()),
            {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, out}}};
  }
  std::fill(extents.begin(), extents.end() - 1, 1);
  const Layout bias = DenseLayout(extents, kBFloat16);
  return {dnnl::matmul::primitive_desc(engine, a, b, bias, out, StrictAttributes()),
          {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, out}}};
}

class MatMul final : public LibraryCall {
 public:
  MatMul(const OneDnn& library, const MatMulShape& shape, bool wide)
      : library_(library),
        primitive_(ChoosePrimitive(library.engine, shape, wide)),
        results_(ElementsOf(shape.batch) * shape.m * shape.n),
        bias_(shape.bias),
        relu_(shape.relu) {}

  [[nodiscard]] int64_t workspace_bytes() const override { return primitive_.scratchpad_bytes(); }
  [[nodiscard]] std::string_view algorithm() const override { return primitive_.algorithm(); }

  absl::Status Run(std::span<std::byte* const> tensors, std::byte* workspace) override {
    return CatchExceptions([&] {
      const LibraryThreads threads(library_.threads);
      std::byte* out = tensors.back();
      if (bias_) {
        primitive_.Run(library_.stream, {tensors[0], tensors[1], tensors[2], out}, workspace);
      } else {
        primitive_.Run(library_.stream, {tensors[0], tensors[1], out}, workspace);
      }
      if (relu_) TakeRelu(reinterpret_cast<uint16_t*>(out));
      return absl::OkStatus();
    });
  }

 private:
  // oneDNN's own ReLU would turn a NaN into 0.
  void TakeRelu(uint16_t* bits) const {
    constexpr uint16_t kMinusZero = 0x8000;
    constexpr uint16_t kMinusInfinity = 0xff80;
    ParallelFor(results_ < kParallelElements ? 1 : library_.threads, results_,
                [bits](int, int64_t begin, int64_t end) {
                  for (int64_t i = begin; i < end; ++i)
                    bits[i] = bits[i] >= kMinusZero && bits[i] <= kMinusInfinity ? 0 : bits[i];
                });
  }

  const OneDnn& library_;
  BoundPrimitive primitive_;
  const int64_t results_;
  const bool bias_, relu_;
};

Prepared UnlessReference(Prepared call) {
  if (call.ok() && absl::StrContains((*call)->algorithm(), "ref"))
    return absl::UnimplementedError("oneDNN has only reference code for this shape");
  return call;
}

// oneDNN 3.13 gets the filter's gradient of two kinds of tiny input wrong.
bool IsMiscomputed(const ConvolutionShape& shape) {
  if (shape.kind != plan::ConvolutionKind::FilterGradient) return false;
  const size_t axes = shape.strides.size();
  // It sorts columns by their remainder modulo the stride, and reads uninitialized memory for a
  // remainder that no column has.
  if (shape.input[axes] < shape.strides.back()) return true;
  // A window that is deeper than the volume reaches the padding on both sides.
  return axes == 3 && shape.input[1] <= (shape.filter[2] - 1) * shape.dilations[0];
}

}  // namespace

bool HasBFloat16Instructions() {
  // An instruction set has the bits of all those that it includes.
  constexpr unsigned kNeeded = dnnl_cpu_isa_avx512_core_bf16;
  return (dnnl_get_effective_cpu_isa() & kNeeded) == kNeeded;
}

std::shared_ptr<LibraryCall> PrepareBFloat16(const OneDnn& library, const MatMulShape& shape) {
  const auto whole = [&](const MatMulShape& part) {
    return UnlessReference(CatchExceptions([&]() -> Prepared {
      const LibraryThreads threads(library.threads);
      return std::make_shared<MatMul>(library, part, /*wide=*/HasLongSums(shape));
    }));
  };
  return SplitLongSums(shape, whole).value_or(nullptr);
}

std::shared_ptr<LibraryCall> PrepareBFloat16(const OneDnn& library, const ConvolutionShape& shape) {
  const bool depthwise = shape.groups > 1 && shape.filter[1] == 1;
  const auto whole = [&](const ConvolutionShape& part) -> Prepared {
    if (IsMiscomputed(part)) return absl::UnimplementedError("oneDNN is wrong for this shape");
    Prepared call = UnlessReference(PrepareConvolution(library, part, /*wide=*/HasLongSums(shape)));
    // Its other kernels would take one channel at a time.
    if (call.ok() && depthwise && !absl::StrContains((*call)->algorithm(), "dw"))
      return absl::UnimplementedError("oneDNN has no depthwise kernel for this shape");
    return call;
  };
  // Even in one running total, a piece's error is at most about that of rounding to bfloat16.
  return SplitLongSums(shape, /*sequential=*/false, whole).value_or(nullptr);
}

}  // namespace lockstep::runtime
