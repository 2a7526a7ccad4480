// Divides a batch of products among threads: by item, and then along m, n or k.

#include <array>
#include <tuple>
#include "runtime/backends/cpu/dense/calls.h"
#include "runtime/backends/cpu/dense/division.h"
#include "runtime/backends/cpu/dense/partials.h"
#include "runtime/backends/cpu/dense/sparse_gemm.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense {
namespace {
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

// What moving one float of A, B or a partial result costs, in multiplications by one lane.
constexpr double kReadCost = 0.4;
constexpr double kPackCost = 1.0;
constexpr double kSumCost = 2.0;
// Kernels divide their work by rows, so a piece that divides them otherwise uses another thread's
// cache.
constexpr double kShareCost = 0.5;

class MatMul final : public Call {
 public:
  // With `swapped`, the operands come as b and then a.
  MatMul(const Team& team, const MatMulShape& shape, bool swapped)
      : routines_(team.routines),
        gemm_(routines_),
        shape_(FoldBatchIntoRows(shape)),
        swapped_(swapped),
        items_(ElementsOf(shape_.batch)),
        threads_(team.ThreadsFor(1.0 * items_ * shape_.m * shape_.n * shape_.k)) {
    Divide();
    if (threads_ > 1) Subdivide();
    parts_ = PartsOf(piece_);
    Reserve((parts_.k - 1) * items_ * shape_.m * shape_.n);
  }

  [[nodiscard]] std::string_view algorithm() const override { return "gemm"; }

 private:
  void Divide() {
    // As in the gradient of a weight.
    const bool rows_along_k = shape_.a_strides.back() != 1 && shape_.b_strides.back() == 1;
    const auto piece_of = [&](int64_t k, int64_t m, int64_t n) {
      return Extents{RoundUp(CeilDiv(shape_.m, m), m == 1 ? 1 : kSliver),
                     RoundUp(CeilDiv(shape_.n, n), kLine), CeilDiv(shape_.k, k)};
    };
    const auto cost = [&](int64_t k, int64_t m, int64_t n) {
      const Extents piece = piece_of(k, m, n);
      const Extents parts = PartsOf(piece);
      const double shared =
          (parts.n > 1 ? piece.m * piece.n : 0) +
          (rows_along_k && parts.m * parts.n > 1 ? (piece.m + piece.n) * piece.k : 0);
      const double each = 1.0 * piece.m * piece.n * piece.k / routines_.lanes +
                          kReadCost * piece.m * piece.k + kPackCost * piece.n * piece.k +
                          kSumCost * (parts.k > 1 ? piece.m * piece.n : 0) + kShareCost * shared;
      return each * CeilDiv(items_ * parts.m * parts.n * parts.k, threads_);
    };
    piece_ = std::apply(piece_of, Cheapest(threads_, {threads_, threads_, threads_}, cost));
  }

  [[nodiscard]] Extents PartsOf(const Extents& piece) const {
    return {CeilDiv(shape_.m, piece.m), CeilDiv(shape_.n, piece.n), CeilDiv(shape_.k, piece.k)};
  }

  // Smaller pieces, where they cost next to nothing, let a quick thread relieve a slow one.
  void Subdivide() {
    constexpr int64_t kHeight = 768;
    const int64_t width = 32 * routines_.lanes;  // of a block of B
    if (piece_.n % width == 0) piece_.n = width;
    if (piece_.m >= 2 * kHeight) piece_.m = RoundUp(CeilDiv(piece_.m, piece_.m / kHeight), kSliver);
  }

  [[nodiscard]] Matrix ItemOf(const float* data, int64_t item, const Dims& strides) const {
    for (size_t axis = shape_.batch.size(); axis-- > 0; item /= shape_.batch[axis])
      data += item % shape_.batch[axis] * strides[axis];
    return {data, strides[strides.size() - 2], strides.back()};
  }

  // Where the pieces begin along m and along k, and where the last ones end.
  [[nodiscard]] std::array<Bounds, 2> Cut(const Matrix& a) const {
    std::array<Bounds, 2> cuts;
    for (int64_t i = 0; i <= parts_.m; ++i) cuts[0].push_back(std::min(i * piece_.m, shape_.m));
    for (int64_t i = 0; i <= parts_.k; ++i) cuts[1].push_back(std::min(i * piece_.k, shape_.k));
    Bounds& along_rows = cuts[a.column == 1 ? 0 : 1];
    const int64_t parts = std::ssize(along_rows) - 1;
    const std::optional<Rows> rows = RowsWorthSkipping(a, {shape_.m, shape_.n, shape_.k});
    if (rows && items_ == 1 && parts > 1) {
      const Spare spare = a.column == 1 ? Spare::kEmptyOrRepeated : Spare::kEmpty;
      if (Bounds even = EvenCuts(*rows, parts, spare); !even.empty()) along_rows = std::move(even);
    }
    return cuts;
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    const int64_t all = items_ * shape_.m * shape_.n;
    const float* bias = shape_.bias ? tensors[2] : nullptr;
    const bool whole = parts_.k == 1;
    const auto [rows, depths] = Cut(ItemOf(tensors[swapped_ ? 1 : 0], 0, shape_.a_strides));
    BalancedFor(
        threads_, items_ * parts_.m * parts_.n * parts_.k, [&](int, int64_t begin, int64_t end) {
          for (int64_t task = begin; task < end; ++task) {
            const int64_t j = task % parts_.n * piece_.n;
            const int64_t band = task / parts_.n % parts_.m;
            const int64_t i = rows[band];
            const int64_t part = task / parts_.n / parts_.m % parts_.k;
            const int64_t item = task / parts_.n / parts_.m / parts_.k;
            const int64_t inner = depths[part];
            float* out = (part == 0 ? tensors.back() : workspace + (part - 1) * all) +
                         (item * shape_.m + i) * shape_.n + j;
            gemm_.Multiply(
                ItemOf(tensors[swapped_ ? 1 : 0], item, shape_.a_strides).From(i, inner),
                ItemOf(tensors[swapped_ ? 0 : 1], item, shape_.b_strides).From(inner, j),
                {rows[band + 1] - i, std::min(piece_.n, shape_.n - j), depths[part + 1] - inner},
                {out, shape_.n, false, part == 0 && bias != nullptr ? bias + j : nullptr,
                 whole && shape_.relu});
          }
        });
    AddPartials(threads_, workspace, parts_.k - 1, all, tensors.back(), shape_.relu);
  }

  const Routines& routines_;
  const SparseGemm gemm_;
  const MatMulShape shape_;
  const bool swapped_;
  const int64_t items_;
  const int threads_;
  Extents piece_{}, parts_{};
};

}  // namespace

std::shared_ptr<LibraryCall> PrepareMatMul(const Team& team, const MatMulShape& shape) {
  return std::make_shared<MatMul>(team, shape, false);
}

std::shared_ptr<LibraryCall> PreparePointwise(const Team& team, const ConvolutionShape& shape) {
  const int64_t in = shape.input.back();
  const int64_t out = shape.output.back();
  if (ElementsOf(shape.filter) != in * out || shape.groups != 1 || ElementsOf(shape.strides) != 1 ||
      std::ranges::max(shape.padding) != 0)
    return nullptr;
  const int64_t pixels = ElementsOf(shape.input) / in;
  constexpr plan::DType kType = plan::DType::F32;
  switch (shape.kind) {
    case plan::ConvolutionKind::Forward:
      return std::make_shared<MatMul>(
          team, MatMulShape{kType, {}, pixels, out, in, {in, 1}, {1, in}}, false);
    case plan::ConvolutionKind::InputGradient:
      return std::make_shared<MatMul>(
          team, MatMulShape{kType, {}, pixels, in, out, {out, 1}, {in, 1}}, true);
    default:
      return std::make_shared<MatMul>(
          team, MatMulShape{kType, {}, out, in, pixels, {1, out}, {in, 1}}, true);
  }
}

}  // namespace lockstep::runtime::dense
