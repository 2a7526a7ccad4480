// A product whose second matrix the plan has packed, as it does a weight that a loop reads in every
// trip. With enough rows, threads divide those, as the loop's kernels do, so that no activation
// changes caches. Otherwise they share the strips, and then a strip's columns, in the same way each
// time, so that each keeps its part of the weight.

#include <algorithm>

#include "runtime/backends/cpu/dense/calls.h"
#include "runtime/backends/cpu/dense/division.h"
#include "runtime/backends/cpu/dense/gemm.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense {
namespace {

class PackedMatMul final : public Call {
 public:
  PackedMatMul(const Team& team, const MatMulShape& shape)
      : routines_(team.routines),
        expected_(team.expected),
        shape_(shape),
        threads_(team.ThreadsFor(1.0 * shape.m * shape.n * shape.k)) {}

  [[nodiscard]] std::string_view algorithm() const override { return "packed gemm"; }

 private:
  // Into bands of rows, slices of each strip, and runs of strips.
  [[nodiscard]] Division Divide() const {
    // Reading B takes as long as so many rows, and reading A as so many columns.
    constexpr int64_t kRows = 4, kColumns = 8;
    constexpr int64_t kShare = 64;  // multiplications, for a value in another thread's row
    return Cheapest(threads_, {CeilDiv(shape_.m, kRows), columns_.units(), strips_.units()},
                    [&](int64_t bands, int64_t slices, int64_t runs) {
                      const int64_t rows = rows_.Longest(bands);
                      const int64_t columns = columns_.Longest(slices);
                      const int64_t strips = strips_.Longest(runs);
                      const int64_t shared = slices * runs > 1 ? shape_.k + columns * strips : 0;
                      return (rows + kRows) * (columns + kColumns) * strips * shape_.k +
                             kShare * rows * shared;
                    });
  }

  void Multiply(int thread, int64_t task, std::span<float* const> tensors) const {
    constexpr int64_t kMostDepth = 256;
    const int64_t depth = Piece(shape_.k, kMostDepth, 1);
    const Matrix a = {tensors[0], shape_.a_strides[0], shape_.a_strides[1]};
    const Result all = {tensors.back(), shape_.n, false, shape_.bias ? tensors[2] : nullptr,
                        shape_.relu};
    const auto [bands, slices, runs] = parts_;
    const Axis::Part band = rows_.PartOf(task / runs / slices, bands);
    const Axis::Part slice = columns_.PartOf(task / runs % slices, slices);
    const Axis::Part run = strips_.PartOf(task % runs, runs);
    size_t blocks = 0;
    for (int64_t strip = run.first; strip < run.first + run.count; ++strip) {
      const float* b = tensors[1] + strip * kPackedStrip * shape_.k + slice.first;
      const int64_t j = strip * kPackedStrip + slice.first;
      for (int64_t i = 0; i < shape_.k && j < shape_.n; i += depth) {
        routines_.multiply({a.From(band.first, i).data, a.row, a.column, kSliver * a.row,
                            b + i * kPackedStrip, routines_.panel, kPackedStrip,
                            all.From(band.first, j).Part(i == 0, i + depth >= shape_.k), band.count,
                            std::min(slice.count, shape_.n - j), std::min(depth, shape_.k - i),
                            Fetched(thread, blocks++, band.count, depth)});
      }
    }
  }

  void Compute(std::span<float* const> tensors, float*) const override {
    ForEach(threads_, parts_[0] * parts_[1] * parts_[2],
            [&](int thread, int64_t task) { Multiply(thread, task, tensors); });
    if (expected_ != nullptr) expected_->clear();
  }

  // In each block a thread fetches the part of one tensor that a kernel will give it.
  [[nodiscard]] Upcoming Fetched(int thread, size_t block, int64_t rows, int64_t depth) const {
    constexpr int64_t kMostLines = 16;  // at once; more would stall the product
    if (expected_ == nullptr || block >= expected_->size()) return {};
    const std::span<const std::byte> tensor = (*expected_)[block];
    const int64_t share = std::ssize(tensor) / int64_t{sizeof(float)} / threads_;
    const int64_t turns = std::max<int64_t>(rows / kSliver - 1, 1) *
                          (kPackedStrip / routines_.panel) * CeilDiv(depth, kLine);
    return {.data = reinterpret_cast<const float*>(tensor.data()) + thread * share,
            .rows = 1,
            .length = share,
            .lines = std::min(CeilDiv(share, kLine * turns), kMostLines)};
  }

  const Routines& routines_;
  std::vector<std::span<const std::byte>>* const expected_;
  const MatMulShape shape_;
  const int threads_;
  const Axis rows_{shape_.m}, strips_{CeilDiv(shape_.n, kPackedStrip)};
  const Axis columns_{std::min(shape_.n, kPackedStrip), kLine};  // of a strip
  const Division parts_ = Divide();
};

}  // namespace

std::shared_ptr<LibraryCall> PreparePackedMatMul(const Team& team, const MatMulShape& shape) {
  return std::make_shared<PackedMatMul>(team, shape);
}

}  // namespace lockstep::runtime::dense
