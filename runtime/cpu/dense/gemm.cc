#include "runtime/cpu/dense/gemm.h"
#include <array>

namespace lockstep::runtime::dense {
namespace {

constexpr int64_t kMostDepth = 256;
// Half the second-level cache of the processors that have such vectors.
constexpr int64_t kBlockFloatsALane = 8 * 1024;
constexpr int64_t kRowsPackedAtOnce = 8 * kSliver;
constexpr int64_t kFewPanels = 8;
constexpr int64_t kCachedFloats = 64 * 1024;

// The length of the fewest equal pieces of at most `most`, rounded up.
int64_t Piece(int64_t total, int64_t most, int64_t unit) {
  return RoundUp(CeilDiv(total, CeilDiv(total, most)), unit);
}

}  // namespace

Packed Gemm::Pack(const Matrix& b, int64_t k, int64_t n, float* to) const {
  const int64_t panel = routines_.panel;
  if (b.column == 1 || n == 1) {
    routines_.pack_panels(b.data, b.row, k, n, to);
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
      const bool last = i + block.k >= size.k;
      visit(i, j, Extents{size.m, std::min(block.n, size.n - j), std::min(block.k, size.k - i)},
            Result{c.data + j, c.row, c.accumulate || i > 0,
                   last && c.bias != nullptr ? c.bias + j : nullptr, last && c.relu});
    }
  }
}

void Gemm::MultiplyBlock(const Matrix& a, const Packed& b, const Extents& size, Result c) const {
  const int64_t panel = b.depth * routines_.panel;
  // Columns an odd number of lines apart do not evict each other, so a few panels read them as they
  // lie.
  const bool spread = a.column % (2 * kLine) == kLine && size.n <= kFewPanels * routines_.panel &&
                      size.k * a.column <= kCachedFloats;
  if (a.column == 1 || a.row != 1 || size.n <= routines_.panel || spread) {
    routines_.multiply(
        {a.data, a.row, a.column, kSliver * a.row, b.data, panel, c, size.m, size.n, size.k});
    return;
  }
  alignas(64) std::array<float, kRowsPackedAtOnce*(kMostDepth + 1)> slivers;
  for (int64_t i = 0; i < size.m; i += kRowsPackedAtOnce, c.data += kRowsPackedAtOnce * c.row) {
    const int64_t rows = std::min(kRowsPackedAtOnce, size.m - i);
    routines_.pack_slivers(a.data + i, a.column, size.k, rows, slivers.data());
    routines_.multiply({slivers.data(), 1, kSliver, kSliver * (size.k + 1), b.data, panel, c, rows,
                        size.n, size.k});
  }
}

void Gemm::Multiply(const Matrix& a, const Packed& b, const Extents& size, const Result& c) const {
  ForEachBlock(size, c, [&](int64_t i, int64_t j, const Extents& block, const Result& part) {
    MultiplyBlock(a.From(0, i), {b.data + j * b.depth + i * routines_.panel, b.depth}, block, part);
  });
}

// Enough for any smaller product too.
int64_t Gemm::ScratchFloats(const Extents& size) const {
  return std::min(PackedFloats(std::min(size.k, kMostDepth), size.n),
                  kBlockFloatsALane * routines_.lanes);
}

void Gemm::Multiply(const Matrix& a, const Matrix& b, const Extents& size, const Result& c,
                    float* scratch) const {
  ForEachBlock(size, c, [&](int64_t i, int64_t j, const Extents& block, const Result& part) {
    MultiplyBlock(a.From(0, i), Pack(b.From(i, j), block.k, block.n, scratch), block, part);
  });
}

}  // namespace lockstep::runtime::dense
