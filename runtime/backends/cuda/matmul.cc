// cuBLAS is column-major, where a row-major out = a @ b reads as out^T = b^T @ a^T. So our b is its
// A. It takes one batch axis; the others become a loop of calls.

#include "runtime/backends/cuda/matmul.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include "runtime/backends/cuda/workspace.h"
#include "runtime/base/text.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime::cuda {
namespace {

// For cuBLAS's A, B and D.
template <typename T>
using Three = std::array<T, 3>;

struct BatchAxis {
  int64_t extent = 1;
  Three<int64_t> strides{};
};

// With those merged that step as one, and the longest last.
std::vector<BatchAxis> BatchAxesOf(const MatMulShape& shape) {
  std::vector<BatchAxis> axes = {{}};
  int64_t dense = shape.m * shape.n;
  for (auto i = std::ssize(shape.batch) - 1; i >= 0; dense *= shape.batch[i--]) {
    if (shape.batch[i] == 1) continue;
    const BatchAxis axis{shape.batch[i], {shape.b_strides[i], shape.a_strides[i], dense}};
    BatchAxis& inner = axes.back();
    if (axis.strides[0] == inner.strides[0] * inner.extent &&
        axis.strides[1] == inner.strides[1] * inner.extent && inner.extent > 1) {
      inner.extent *= axis.extent;
    } else {
      axes.push_back(axis);
    }
  }
  std::ranges::stable_sort(axes, {}, &BatchAxis::extent);
  return axes;
}

// A matrix as cuBLAS finds it in memory.
struct Stored {
  Stored(int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride)
      : transposed(!((row_stride == 1 || rows == 1) && (columns == 1 || column_stride >= rows))),
        rows(transposed ? columns : rows),
        columns(transposed ? rows : columns),
        leading(this->columns == 1 ? this->rows
                : transposed       ? row_stride
                                   : column_stride) {}

  bool transposed;
  int64_t rows, columns, leading;
};

class Product final : public QueuedCall {
 public:
  Product(const Cublas& cublas, cublasLtHandle_t handle, WorkQueue& queue, const MatMulShape& shape)
      : QueuedCall(queue, CudaWorkspace(shape)),
        cublas_(cublas),
        handle_(handle),
        stream_(queue.stream()),
        shape_(shape),
        looped_(BatchAxesOf(shape)),
        batch_(looped_.back()) {
    looped_.pop_back();
  }

  absl::Status Describe() {
    const auto a = std::span(shape_.a_strides).last(2);
    const auto b = std::span(shape_.b_strides).last(2);
    const Three<Stored> stored = {Stored(shape_.n, shape_.k, b[1], b[0]),
                                  Stored(shape_.k, shape_.m, a[1], a[0]),
                                  Stored(shape_.n, shape_.m, 1, shape_.n)};
    const cudaDataType type = shape_.dtype == plan::DType::F32   ? CUDA_R_32F
                              : shape_.dtype == plan::DType::F16 ? CUDA_R_16F
                                                                 : CUDA_R_16BF;
    if (batch_.extent > INT32_MAX)
      return absl::OutOfRangeError("there are too many matrices for cuBLAS");
    for (size_t i = 0; i < stored.size(); ++i) {
      cublasLtMatrixLayout_t layout = nullptr;
      LOCKSTEP_CUDA(cublas_, cublasLtMatrixLayoutCreate, &layout, type, stored[i].rows,
                    stored[i].columns, stored[i].leading);
      layouts_[i] = {layout, cublas_.cublasLtMatrixLayoutDestroy};
      if (batch_.extent == 1) continue;
      const auto count = static_cast<int32_t>(batch_.extent);
      LOCKSTEP_CUDA(cublas_, cublasLtMatrixLayoutSetAttribute, layout,
                    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof(count));
      LOCKSTEP_CUDA(cublas_, cublasLtMatrixLayoutSetAttribute, layout,
                    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &batch_.strides[i],
                    sizeof(int64_t));
    }
    cublasLtMatmulDesc_t operation = nullptr;
    LOCKSTEP_CUDA(
        cublas_, cublasLtMatmulDescCreate, &operation,
        shape_.tf32 && type == CUDA_R_32F ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
        CUDA_R_32F);
    operation_ = {operation, cublas_.cublasLtMatmulDescDestroy};
    LOCKSTEP_RETURN_IF_ERROR(Set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA,
                                          stored[0].transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    LOCKSTEP_RETURN_IF_ERROR(Set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB,
                                          stored[1].transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    if (!shape_.bias) return absl::OkStatus();
    return Set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE,
                         shape_.relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS);
  }

  [[nodiscard]] std::string_view algorithm() const override { return "cuBLASLt"; }

  absl::Status Issue(std::span<const CUdeviceptr> tensors, void* workspace) override {
    if (shape_.bias) LOCKSTEP_RETURN_IF_ERROR(Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, tensors[2]));
    const Three<CUdeviceptr> first = {tensors[1], tensors[0], tensors.back()};
    LOCKSTEP_ASSIGN_OR_RETURN(const cublasLtMatmulAlgo_t* chosen, AlgorithmFor(first));
    return IssueFrom(0, first, *chosen, workspace);
  }

 private:
  template <typename Value>
  absl::Status Set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    LOCKSTEP_CUDA(cublas_, cublasLtMatmulDescSetAttribute, operation_.get(), attribute, &value,
                  sizeof(value));
    return absl::OkStatus();
  }

  // A view may start anywhere in its buffer, and the fastest algorithms need it aligned.
  absl::StatusOr<const cublasLtMatmulAlgo_t*> AlgorithmFor(const Three<CUdeviceptr>& first) {
    Three<uint32_t> alignments{};
    for (size_t i = 0; i < first.size(); ++i) {
      uint64_t bits = first[i] | kCudaBlockAlignment | batch_.strides[i] * ByteWidth(shape_.dtype);
      for (const BatchAxis& axis : looped_) bits |= axis.strides[i] * ByteWidth(shape_.dtype);
      alignments[i] = 1U << std::countr_zero(bits);
    }
    if (const auto known = algorithms_.find(alignments); known != algorithms_.end())
      return &known->second;

    cublasLtMatmulPreference_t wishes = nullptr;
    LOCKSTEP_CUDA(cublas_, cublasLtMatmulPreferenceCreate, &wishes);
    const Owned<cublasLtMatmulPreference_t> owned(wishes, cublas_.cublasLtMatmulPreferenceDestroy);
    const uint64_t workspace = workspace_bytes();
    LOCKSTEP_CUDA(cublas_, cublasLtMatmulPreferenceSetAttribute, wishes,
                  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof(workspace));
    // A long sum that is split must still be added up in float32, and in a fixed order.
    for (const auto& [attribute, value] :
         std::initializer_list<std::pair<cublasLtMatmulPreferenceAttributes_t, uint32_t>>{
             {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignments[0]},
             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignments[1]},
             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignments[2]},
             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignments[2]}}) {
      LOCKSTEP_CUDA(cublas_, cublasLtMatmulPreferenceSetAttribute, wishes, attribute, &value,
                    sizeof(value));
    }
    std::array<cublasLtMatmulHeuristicResult_t, 4> offers{};
    int count = 0;
    LOCKSTEP_CUDA(cublas_, cublasLtMatmulAlgoGetHeuristic, handle_, operation_.get(),
                  layouts_[0].get(), layouts_[1].get(), layouts_[2].get(), layouts_[2].get(),
                  wishes, offers.size(), offers.data(), &count);
    for (const cublasLtMatmulHeuristicResult_t& offer : std::span(offers).first(count)) {
      if (offer.state == CUBLAS_STATUS_SUCCESS) return &(algorithms_[alignments] = offer.algo);
    }
    return absl::UnimplementedError("cuBLASLt has no algorithm for a product with m, n, k = " +
                                    FormatShape(std::array{shape_.m, shape_.n, shape_.k}));
  }

  absl::Status IssueFrom(size_t axis, Three<CUdeviceptr> at, const cublasLtMatmulAlgo_t& chosen,
                         void* workspace) {
    if (axis == looped_.size()) {
      const float one = 1;
      const float zero = 0;
      const auto pointers = std::bit_cast<Three<void*>>(at);
      LOCKSTEP_CUDA(cublas_, cublasLtMatmul, handle_, operation_.get(), &one, pointers[0],
                    layouts_[0].get(), pointers[1], layouts_[1].get(), &zero, pointers[2],
                    layouts_[2].get(), pointers[2], layouts_[2].get(), &chosen, workspace,
                    workspace_bytes(), stream_);
      return absl::OkStatus();
    }
    for (int64_t step = 0; step < looped_[axis].extent; ++step) {
      LOCKSTEP_RETURN_IF_ERROR(IssueFrom(axis + 1, at, chosen, workspace));
      for (size_t i = 0; i < at.size(); ++i)
        at[i] += looped_[axis].strides[i] * ByteWidth(shape_.dtype);
    }
    return absl::OkStatus();
  }

  const Cublas& cublas_;
  cublasLtHandle_t handle_;
  CUstream stream_;
  const MatMulShape shape_;
  std::vector<BatchAxis> looped_;
  const BatchAxis batch_;
  Three<Owned<cublasLtMatrixLayout_t>> layouts_;
  Owned<cublasLtMatmulDesc_t> operation_;
  std::map<Three<uint32_t>, cublasLtMatmulAlgo_t> algorithms_;  // by alignment
};

}  // namespace

absl::StatusOr<MatMuls> MatMuls::Create(const Gpu& gpu, WorkQueue& queue) {
  LOCKSTEP_ASSIGN_OR_RETURN(const Cublas* cublas, OpenCublas());
  cublasLtHandle_t handle = nullptr;
  LOCKSTEP_CUDA(*cublas, cublasLtCreate, &handle);
  return MatMuls(*cublas, queue, gpu.Own(handle, cublas->cublasLtDestroy));
}

absl::StatusOr<std::shared_ptr<LibraryCall>> MatMuls::Prepare(const MatMulShape& shape) const {
  auto product = std::make_shared<Product>(*cublas_, handle_.get(), *queue_, shape);
  LOCKSTEP_RETURN_IF_ERROR(product->Describe());
  return product;
}

}  // namespace lockstep::runtime::cuda
