#include "runtime/backends/cpu/dense/sparse_gemm.h"
#include <array>

namespace lockstep::runtime::dense {
namespace {

// Of a block. One word of one strip of B stays in the first-level cache while these rows pass.
constexpr int64_t kRows = 128, kDepth = 256, kBlockFloats = 48 * 1024;
constexpr int64_t kMostWords = kDepth / 32, kMostTiles = kBlockFloats / 2048;
// Of a result that is made transposed.
constexpr int64_t kTurnedRows = 256, kTurnedColumns = 128, kTurnedDepth = 128;

// The share of zeros from which skipping them pays. Each multiplication then needs a load of its
// own, and the first-level cache cannot keep up with the widest vectors.
double LeastZeros(const Routines& routines) { return routines.lanes > 8 ? 0.7 : 0.4; }

bool IsPlain(const Result& c) {
  return !c.accumulate && c.bias == nullptr && !c.relu && c.picks == nullptr;
}

// Copies [count, length] to rows that are `step` apart.
void CopyRows(const Routines& routines, const Lines& from, int64_t count, int64_t length, float* to,
              int64_t step) {
  if (from.picks == nullptr)
    return routines.copy_pieces(from.data, from.step, count, length, to, step);
  for (int64_t i = 0; i < count; ++i) routines.copy_pieces(from[i], 0, 1, length, to + i * step, 0);
}

Extents Transposed(const Extents& size) { return {size.n, size.m, size.k}; }

}  // namespace

std::optional<Rows> RowsWorthSkipping(const Matrix& a, const Extents& size) {
  constexpr int64_t kLeastWork = 8192, kLeastUses = 32;
  if ((a.column != 1 && a.row != 1) || size.n < kLeastUses) return std::nullopt;
  const Rows rows =
      a.column == 1 ? Rows{a.data, size.m, a.row, size.k} : Rows{a.data, size.k, a.column, size.m};
  return rows.length * size.n >= kLeastWork ? std::optional(rows) : std::nullopt;
}

bool SparseGemm::Repays(const Extents& size) const {
  return size.m >= 24 && size.n >= width_ && size.k >= 32 && size.m * size.n * size.k >= 1 << 19;
}

void SparseGemm::MultiplyBlock(const Matrix& a, const Matrix& b, const Extents& size,
                               const Result& c) const {
  static_assert(kBlockFloats + kRows * (kDepth + kLine) <=
                std::tuple_size_v<decltype(Scratch::packed)>);
  float* scratch = Scratch::OfThisThread().packed.data();
  const int64_t words = CeilDiv(size.k, word_);
  const auto tile = [&](int64_t j, int64_t word) { return j / width_ * words + word; };
  std::array<uint64_t, kMostTiles> always;
  for (int64_t j = 0; j < size.n; j += width_) {
    float* to = scratch + tile(j, 0) * word_ * width_;
    if (b.column == 1) {
      CopyRows(routines_, b.From(0, j).Rows(), size.k, width_, to, width_);
    } else {
      routines_.transpose(b.From(0, j).data, b.column, width_, size.k, to, width_);
    }
    for (int64_t word = 0; word < words; ++word) {
      const int64_t depth = std::min(word_, size.k - word * word_);
      always[tile(j, word)] =
          IsFinite(routines_, {to + word * word_ * width_, 0, 1}, 1, depth * width_)
              ? 0
              : ~uint64_t{0} >> (64 - depth);
    }
  }
  float* turned = scratch + words * word_ * size.n;
  std::array<uint64_t, kMostWords * kRows> marks;
  const int64_t each = Piece(size.m, kRows, 1);
  for (int64_t i = 0; i < size.m; i += each) {
    const int64_t rows = std::min(each, size.m - i);
    Matrix left = a.From(i, 0);
    if (a.columns != nullptr) {
      static_assert(kRows * kDepth <= std::tuple_size_v<decltype(Scratch::gathered)>);
      float* gathered = Scratch::OfThisThread().gathered.data();
      CopyRows(routines_, left.Transposed().Rows(), size.k, rows, gathered, kRows);
      left = {gathered, 1, kRows};
    }
    if (a.column != 1) {
      routines_.transpose(left.data, left.column, size.k, rows, turned, OddLines(size.k));
      left = {turned, OddLines(size.k), 1};
    }
    routines_.mark(left.Rows(), rows, size.k, marks.data());
    for (int64_t j = 0; j < size.n; j += width_) {
      for (int64_t word = 0; word < words; ++word) {
        routines_.multiply_strip({left.data + word * word_, left.row, &marks[word * rows],
                                  always[tile(j, word)], scratch + tile(j, word) * word_ * width_,
                                  c.From(i, j).Part(word == 0, word + 1 == words), rows});
      }
    }
  }
}

// Columns past the last whole strip are done densely.
void SparseGemm::SkipLeft(const Matrix& a, const Matrix& b, const Extents& size,
                          const Result& c) const {
  const int64_t whole = size.n / width_ * width_;
  if (whole < size.n)
    gemm_.Multiply(a, b.From(0, whole), {size.m, size.n - whole, size.k}, c.From(0, whole));
  if (whole == 0) return;
  const int64_t depth = Piece(size.k, kDepth, word_);
  const int64_t columns = Piece(whole, kBlockFloats / depth / width_ * width_, width_);
  for (int64_t j = 0; j < whole; j += columns) {
    for (int64_t i = 0; i < size.k; i += depth) {
      MultiplyBlock(a.From(0, i), b.From(i, j),
                    {size.m, std::min(columns, whole - j), std::min(depth, size.k - i)},
                    c.From(0, j).Part(i == 0, i + depth >= size.k));
    }
  }
}

void SparseGemm::SkipRight(const Matrix& a, const Matrix& b, const Extents& size,
                           const Result& c) const {
  static_assert(kTurnedRows * (kTurnedColumns + kLine) <=
                std::tuple_size_v<decltype(Scratch::result)>);
  float* scratch = Scratch::OfThisThread().result.data();
  for (int64_t i = 0; i < size.m; i += kTurnedColumns) {
    for (int64_t j = 0; j < size.n; j += kTurnedRows) {
      const Extents part = {std::min(kTurnedRows, size.n - j), std::min(kTurnedColumns, size.m - i),
                            size.k};
      const int64_t row = OddLines(part.n);
      SkipLeft(b.From(0, j).Transposed(), a.From(i, 0).Transposed(), part, {scratch, row});
      routines_.transpose(scratch, row, part.m, part.n, c.From(i, j).data, c.row);
    }
  }
}

void SparseGemm::SkipElements(const Matrix& a, const Matrix& b, const Extents& size,
                              const Result& c) const {
  if (Repays(size) && ShareOfZeros(a, size.m, size.k) >= LeastZeros(routines_))
    return SkipLeft(a, b, size, c);
  if (IsPlain(c) && size.k >= kTurnedDepth && Repays(Transposed(size)) &&
      ShareOfZeros(b, size.k, size.n) >= LeastZeros(routines_))
    return SkipRight(a, b, size, c);
  gemm_.Multiply(a, b, size, c);
}

// Equal rows have one result, even where they meet a bias or an infinity.
bool SparseGemm::SkipRows(const Matrix& a, const Matrix& b, const Extents& size,
                          const Result& c) const {
  const std::optional<Rows> rows = RowsWorthSkipping(a, size);
  if (!rows || a.column != 1 || c.accumulate) return false;
  const std::optional<Picks> picks = PickRows(routines_, *rows, Spare::kEmptyOrRepeated);
  if (!picks) return false;
  Result picked = c;
  picked.picks = picks->numbers.data();
  SkipElements({a.data, a.row, 1, picked.picks}, b, {picks->count, size.n, size.k}, picked);
  for (const auto& [first, count, like] : picks->gaps)
    routines_.copy_pieces(c.From(like, 0).data, 0, count, size.n, c.From(first, 0).data, c.row);
  return true;
}

// As in the gradient of a weight, where either operand may be the one with empty rows.
bool SparseGemm::SkipDepth(const Matrix& a, const Matrix& b, const Extents& size,
                           const Result& c) const {
  if (a.row != 1 || a.column == 1 || b.column != 1 || b.row == 1) return false;
  const auto skip = [&](const Matrix& sparse, const Matrix& other, const Extents& extents) {
    const std::optional<Rows> rows = RowsWorthSkipping(sparse, extents);
    const std::optional<Picks> picks =
        rows ? PickRows(routines_, *rows, Spare::kEmpty) : std::nullopt;
    if (!picks) return false;
    const bool safe = std::ranges::all_of(picks->gaps, [&](const Picks::Gap& gap) {
      return IsFinite(routines_, other.From(gap.first, 0), gap.count, extents.n);
    });
    const int32_t* numbers = picks->numbers.data();
    if (safe)
      SkipElements({a.data, 1, a.column, nullptr, numbers}, {b.data, b.row, 1, numbers},
                   {size.m, size.n, picks->count}, c);
    return safe;
  };
  return skip(a, b, size) || skip(b.Transposed(), a.Transposed(), Transposed(size));
}

void SparseGemm::Multiply(const Matrix& a, const Matrix& b, const Extents& size,
                          const Result& c) const {
  if (!SkipRows(a, b, size, c) && !SkipDepth(a, b, size, c)) SkipElements(a, b, size, c);
}

}  // namespace lockstep::runtime::dense
