#include "runtime/backends/cpu/dense/gemm.h"
#include <array>
#include <memory>

namespace lockstep::runtime::dense {
namespace {

constexpr int64_t kMostDepth = 256;
// Half the second-level cache of the processors that have such vectors.
constexpr int64_t kBlockFloatsALane = 8 * 1024;
constexpr int64_t kRowsPackedAtOnce = 8 * kSliver;
constexpr int64_t kFewPanels = 8;
constexpr int64_t kThin = 64, kShortRow = 256;  // for MultiplyUnpacked
constexpr int64_t kCachedFloats = 64 * 1024;
constexpr int64_t kMostTransposedRows = 128, kTransposedColumns = 16 * kSliver;

Upcoming PartOf(const Matrix& x, int64_t rows, int64_t columns) {
  return x.column == 1 ? Upcoming{x.At(0, 0), rows, x.row, columns}
                       : Upcoming{x.At(0, 0), columns, x.column, rows};
}

}  // namespace

Scratch& Scratch::OfThisThread() {
  static_assert(kBlockFloatsALane * kLine <= std::tuple_size_v<decltype(packed)>);
  thread_local const std::unique_ptr<Scratch> kOwn = std::make_unique_for_overwrite<Scratch>();
  return *kOwn;
}

Packed Gemm::Pack(const Matrix& b, int64_t k, int64_t n, float* to) const {
  const int64_t panel = routines_.panel;
  if (b.column == 1 || n == 1) {
    routines_.pack_panels(b.Rows(), k, n, to);
    return {to, k};
  }
  for (int64_t j = 0; j < n; j += panel) {
    // Stale bytes could be denormals, which are slow.
    if (n - j < panel && n % routines_.lanes != 0) std::fill_n(to + j * k, k * panel, 0.0F);
    routines_.transpose(b.From(0, j).data, b.column, std::min(panel, n - j), k, to + j * k, panel);
  }
  return {to, k};
}

Extents Gemm::BlockOf(const Extents& size) const {
  const int64_t k = Piece(size.k, kMostDepth, 1);
  const int64_t most = kBlockFloatsALane * routines_.lanes / k / routines_.panel * routines_.panel;
  return {size.m, Piece(size.n, most, routines_.panel), k};
}

// `visit` gets a block's first row and column of B, its extents, and its part of the result.
template <typename Visit>
void Gemm::ForEachBlock(const Extents& size, const Result& c, const Visit& visit) const {
  const Extents block = BlockOf(size);
  for (int64_t j = 0; j < size.n; j += block.n) {
    for (int64_t i = 0; i < size.k; i += block.k) {
      visit(i, j, Extents{size.m, std::min(block.n, size.n - j), std::min(block.k, size.k - i)},
            c.From(0, j).Part(i == 0, i + block.k >= size.k));
    }
  }
}

// Spreads the asking over a product.
Upcoming Gemm::During(const Extents& size, Upcoming upcoming) const {
  upcoming.lines =
      CeilDiv(upcoming.rows * CeilDiv(upcoming.length, kLine),
              CeilDiv(size.m, kSliver) * CeilDiv(size.n, routines_.panel) * CeilDiv(size.k, kLine));
  return upcoming;
}

void Gemm::MultiplyBlock(const Matrix& a, const Packed& b, const Extents& size, Result c,
                         const Upcoming& then) const {
  const int64_t panel = b.depth * routines_.panel;
  // Columns an odd number of lines apart do not evict each other, so a few panels read them as they
  // lie.
  const bool spread = a.column % (2 * kLine) == kLine && size.n <= kFewPanels * routines_.panel &&
                      size.k * a.column <= kCachedFloats;
  if (a.columns == nullptr &&
      (a.column == 1 || a.row != 1 || size.n <= routines_.panel || spread)) {
    routines_.multiply({a.data, a.row, a.column, kSliver * a.row, b.data, panel, routines_.panel, c,
                        size.m, size.n, size.k, During(size, then)});
    return;
  }
  alignas(64) std::array<float, kRowsPackedAtOnce*(kMostDepth + 1)> slivers;
  for (int64_t i = 0; i < size.m; i += kRowsPackedAtOnce, c.data += kRowsPackedAtOnce * c.row) {
    const int64_t rows = std::min(kRowsPackedAtOnce, size.m - i);
    routines_.pack_slivers(a.From(i, 0).Transposed().Rows(), size.k, rows, slivers.data());
    const int64_t left = size.m - i - rows;
    const Upcoming next =
        left > 0 ? PartOf(a.From(i + rows, 0), std::min(rows, left), size.k) : then;
    routines_.multiply({slivers.data(), 1, kSliver, kSliver * (size.k + 1), b.data, panel,
                        routines_.panel, c, rows, size.n, size.k,
                        During({rows, size.n, size.k}, next)});
  }
}

void Gemm::Multiply(const Matrix& a, const Packed& b, const Extents& size, const Result& c) const {
  ForEachBlock(size, c, [&](int64_t i, int64_t j, const Extents& block, const Result& part) {
    MultiplyBlock(a.From(0, i), {b.data + j * b.depth + i * routines_.panel, b.depth}, block, part);
  });
}

// As in the gradient of a narrow layer's weight: each element is used too little to repay a copy,
// and the rows are short enough for a few to stay in the cache together.
void Gemm::MultiplyUnpacked(const Matrix& a, const Matrix& b, const Extents& size,
                            const Result& c) const {
  const int64_t depth =
      Piece(size.k, std::min(kMostDepth, kCachedFloats / 2 / std::max(a.column, b.row)), kLine);
  for (int64_t i = 0; i < size.k; i += depth) {
    const Extents block = {size.m, size.n, std::min(depth, size.k - i)};
    const int64_t next = i + block.k;
    const int64_t more = std::min(depth, size.k - next);
    routines_.multiply({a.From(0, i).data, 1, a.column, kSliver, b.From(i, 0).data, routines_.panel,
                        b.row, c.Part(i == 0, more == 0), block.m, block.n, block.k,
                        During(block, size.m < size.n ? PartOf(b.From(next, 0), more, size.n)
                                                      : PartOf(a.From(0, next), size.m, more))});
  }
}

// As when a linear layer gets a small batch: packing the weight would take a large share of the
// time. The result's transpose reads it as it lies.
bool Gemm::PrefersTransposed(const Matrix& a, const Matrix& b, const Extents& size,
                             const Result& c) const {
  if (a.column != 1 || b.row != 1 || b.column == 1 || c.picks != nullptr || c.accumulate)
    return false;
  const int64_t rows = RoundUp(size.m, routines_.panel);
  if (rows > kMostTransposedRows || rows * size.k > kBlockFloatsALane * routines_.lanes)
    return false;
  const int64_t move = 2 * routines_.lanes;  // multiplications, in the time to transpose a value
  return (rows - size.m) * size.n * size.k + move * size.m * (size.k + 2 * size.n) <
         move * size.n * size.k;
}

void Gemm::MultiplyTransposed(const Matrix& a, const Matrix& b, const Extents& size,
                              const Result& c) const {
  static_assert(kTransposedColumns * (kMostTransposedRows + kLine) <=
                std::tuple_size_v<decltype(Scratch::gathered)>);
  Scratch& scratch = Scratch::OfThisThread();
  const Packed right = Pack(a.Transposed(), size.k, size.m, scratch.packed.data());
  const int64_t row = OddLines(size.m);
  for (int64_t j = 0; j < size.n; j += kTransposedColumns) {
    const int64_t columns = std::min(kTransposedColumns, size.n - j);
    for (int64_t i = 0; c.bias != nullptr && i < columns; ++i)
      std::fill_n(&scratch.gathered[i * row], size.m, c.bias[j + i]);
    Multiply(b.From(0, j).Transposed(), right, {columns, size.m, size.k},
             {scratch.gathered.data(), row, c.bias != nullptr, nullptr, c.relu});
    routines_.transpose(scratch.gathered.data(), row, columns, size.m, c.From(0, j).data, c.row);
  }
}

void Gemm::Multiply(const Matrix& a, const Matrix& b, const Extents& size, const Result& c) const {
  if (PrefersTransposed(a, b, size, c)) return MultiplyTransposed(a, b, size, c);
  if (a.row == 1 && b.column == 1 && b.rows == nullptr && size.n % routines_.lanes == 0 &&
      size.k > kMostDepth && std::min(size.m, size.n) <= kThin && std::min(a.column, b.row) > 0 &&
      std::max(a.column, b.row) <= kShortRow)
    return MultiplyUnpacked(a, b, size, c);
  float* scratch = Scratch::OfThisThread().packed.data();
  ForEachBlock(size, c, [&](int64_t i, int64_t j, const Extents& block, const Result& part) {
    const int64_t next = i + block.k;
    const int64_t more = std::min(block.k, size.k - next);
    Upcoming then;
    if (more > 0 && size.m < size.n) {
      then = PartOf(b.From(next, j), more, block.n);
    } else if (more > 0 && a.column != 1) {
      then = PartOf(a.From(0, next), std::min(size.m, kRowsPackedAtOnce), more);
    }
    MultiplyBlock(a.From(0, i), Pack(b.From(i, j), block.k, block.n, scratch), block, part, then);
  });
}

}  // namespace lockstep::runtime::dense
