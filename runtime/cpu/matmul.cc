#include "runtime/cpu/matmul.h"

#include <algorithm>
#include <vector>

#include "runtime/base/status.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/widen.h"

namespace lockstep::runtime {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

// With fewer multiplications than this, starting the other threads costs more than it saves.
constexpr double kParallelMultiplications = 150'000;

// The stride of an axis of extent 1 is arbitrary in a plan, but oneDNN judges the layout by it.
absl::StatusOr<dnnl::memory::desc> MatrixLayout(int64_t rows, int64_t columns, int64_t row_stride,
                                                int64_t column_stride) {
  const auto layout = [&](int64_t down, int64_t across) {
    return dnnl::memory::desc({rows, columns}, dnnl::memory::data_type::f32, {down, across});
  };
  if ((columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns)) {
    return layout(rows == 1 ? columns : row_stride, 1);
  }
  if ((rows == 1 || row_stride == 1) && (columns == 1 || column_stride >= rows)) {
    return layout(1, columns == 1 ? rows : column_stride);
  }
  return absl::InternalError(absl::StrCat("a ", rows, " by ", columns,
                                          " matrix cannot be multiplied with strides ", row_stride,
                                          " and ", column_stride));
}

// Where consecutive items share `b` and their rows of `a` follow each other, they are one product.
MatMulShape FoldBatchIntoRows(MatMulShape shape) {
  while (!shape.batch.empty()) {
    const size_t axis = shape.batch.size() - 1;
    const int64_t extent = shape.batch[axis];
    const int64_t stride = shape.a_strides[axis];
    int64_t& row_stride = shape.a_strides[axis + 1];
    if (extent != 1) {
      const bool row_major = shape.k == 1 || shape.a_strides[axis + 2] == 1;
      const bool follow = shape.m == 1 ? stride >= shape.k : stride == shape.m * row_stride;
      if (shape.b_strides[axis] != 0 || !row_major || !follow) break;
      if (shape.m == 1) row_stride = stride;
      shape.m *= extent;
    }
    shape.batch.pop_back();
    shape.a_strides.erase(shape.a_strides.begin() + axis);
    shape.b_strides.erase(shape.b_strides.begin() + axis);
  }
  return shape;
}

// From each tensor's first element to its last.
Dims ElementsSpanned(const MatMulShape& shape) {
  const auto span = [&](const Dims& strides, int64_t rows, int64_t columns) {
    Dims extents = shape.batch;
    extents.insert(extents.end(), {rows, columns});
    int64_t elements = 1;
    for (size_t axis = 0; axis < extents.size(); ++axis) {
      elements += (extents[axis] - 1) * strides[axis];
    }
    return elements;
  };
  Dims spans = {span(shape.a_strides, shape.m, shape.k), span(shape.b_strides, shape.k, shape.n)};
  if (shape.bias) spans.push_back(shape.n);
  spans.push_back(ElementsOf(shape.batch) * shape.m * shape.n);
  return spans;
}

class MatMul final : public LibraryCall {
 public:
  MatMul(const OneDnn& library, MatMulShape shape, const dnnl::memory::desc& a,
         const dnnl::memory::desc& b)
      : library_(library), shape_(std::move(shape)), items_(ElementsOf(shape_.batch)) {
    const double multiplications =
        static_cast<double>(items_ * shape_.m * shape_.n) * static_cast<double>(shape_.k);
    const int threads = multiplications < kParallelMultiplications ? 1 : library.threads();
    // Sharing the items is best unless it leaves threads idle for much of the time.
    const int64_t rounds = (items_ + threads - 1) / threads;
    const bool share_items = 4 * items_ >= 3 * rounds * threads;
    threads_an_item_ = share_items ? 1 : threads;

    SetLibraryThreads(threads_an_item_);
    const dnnl::memory::desc out({shape_.m, shape_.n}, dnnl::memory::data_type::f32,
                                 dnnl::memory::format_tag::ab);
    const dnnl::matmul::primitive_desc description(library.engine, a, b, out, StrictAttributes());
    for (int lane = 0; lane < (share_items ? threads : 1); ++lane) {
      lanes_.push_back(
          {{description, {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, out}}}, {}});
    }
  }

  [[nodiscard]] int64_t workspace_bytes() const override {
    return std::ssize(lanes_) * lanes_[0].primitive.scratchpad_bytes();
  }

  [[nodiscard]] std::string_view algorithm() const override {
    return lanes_[0].primitive.algorithm();
  }

  absl::Status Run(std::span<std::byte* const> tensors, std::byte* workspace) override {
    const std::byte* a = tensors[0];
    const std::byte* b = tensors[1];
    std::byte* out = tensors.back();
    ParallelFor(
        static_cast<int>(lanes_.size()), items_, [&](int thread, int64_t begin, int64_t end) {
          Lane& lane = lanes_[thread];
          std::byte* scratchpad = workspace + thread * lane.primitive.scratchpad_bytes();
          lane.status = CatchExceptions([&] {
            SetLibraryThreads(threads_an_item_);
            for (int64_t item = begin; item < end; ++item) {
              lane.primitive.Run(
                  library_.streams[thread],
                  {a + OffsetOf(item, shape_.a_strides), b + OffsetOf(item, shape_.b_strides),
                   out + item * shape_.m * shape_.n * kFloatBytes},
                  scratchpad);
            }
            return absl::OkStatus();
          });
        });
    for (const Lane& lane : lanes_) LOCKSTEP_RETURN_IF_ERROR(lane.status);
    if (shape_.bias) AddBias(reinterpret_cast<float*>(tensors[2]), reinterpret_cast<float*>(out));
    return absl::OkStatus();
  }

 private:
  // What one of the threads that share the items needs for itself.
  struct Lane {
    BoundPrimitive primitive;
    absl::Status status;
  };

  // oneDNN's own ReLU would turn a NaN into 0.
  void AddBias(const float* bias, float* out) const {
    ParallelFor(library_.threads(), items_ * shape_.m, [&](int, int64_t begin, int64_t end) {
      for (float* row = out + begin * shape_.n; row < out + end * shape_.n; row += shape_.n) {
        for (int64_t column = 0; column < shape_.n; ++column) {
          const float sum = row[column] + bias[column];
          row[column] = shape_.relu && sum < 0 ? 0 : sum;
        }
      }
    });
  }

  [[nodiscard]] int64_t OffsetOf(int64_t item, const Dims& strides) const {
    int64_t offset = 0;
    for (size_t axis = shape_.batch.size(); axis-- > 0;) {
      offset += item % shape_.batch[axis] * strides[axis];
      item /= shape_.batch[axis];
    }
    return offset * kFloatBytes;
  }

  const OneDnn& library_;
  const MatMulShape shape_;
  const int64_t items_;
  int threads_an_item_ = 1;
  std::vector<Lane> lanes_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<LibraryCall>> PrepareMatMul(const OneDnn& library,
                                                           const MatMulShape& shape) {
  if (shape.dtype != plan::DType::F32) {
    MatMulShape wide = shape;
    wide.dtype = plan::DType::F32;
    LOCKSTEP_ASSIGN_OR_RETURN(std::shared_ptr<LibraryCall> call, PrepareMatMul(library, wide));
    return Widen(std::move(call), shape.dtype, ElementsSpanned(shape), library.threads());
  }
  MatMulShape folded = FoldBatchIntoRows(shape);
  const size_t row = folded.batch.size();
  return CatchExceptions([&]() -> absl::StatusOr<std::shared_ptr<LibraryCall>> {
    LOCKSTEP_ASSIGN_OR_RETURN(
        const dnnl::memory::desc a,
        MatrixLayout(folded.m, folded.k, folded.a_strides[row], folded.a_strides[row + 1]));
    LOCKSTEP_ASSIGN_OR_RETURN(
        const dnnl::memory::desc b,
        MatrixLayout(folded.k, folded.n, folded.b_strides[row], folded.b_strides[row + 1]));
    return std::make_shared<MatMul>(library, std::move(folded), a, b);
  });
}

}  // namespace lockstep::runtime
