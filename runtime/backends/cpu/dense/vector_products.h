// The innermost loops of a product, and the packing of its operands.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_VECTOR_PRODUCTS_H_
#define RUNTIME_BACKENDS_CPU_DENSE_VECTOR_PRODUCTS_H_

#include "runtime/backends/cpu/dense/routines.h"
#include "runtime/backends/cpu/dense/vectors.h"

namespace lockstep::runtime::dense {

template <typename Set>
struct VectorProducts : Vectors<Set> {
  using V = Vectors<Set>::Floats;
  using Four = Vectors<Set>::Four;
  using Vectors<Set>::Least, Vectors<Set>::Load, Vectors<Set>::LoadSome, Vectors<Set>::Store,
      Vectors<Set>::StoreSome;
  static constexpr int64_t kLanes = Set::kLanes;
  static constexpr int64_t kPanel = kLanes * Set::kVectors;
  // A tile this shallow ends before its result's lines could arrive, so it asks for the next
  // sliver's.
  static constexpr int64_t kShallow = 64;

  [[gnu::always_inline]] static void AskFor(Upcoming& next) {
#pragma nounroll
    for (int64_t line = next.lines; line > 0 && next.rows > 0; --line) {
      __builtin_prefetch(next.data + next.done, 0, 2);
      next.done += kLine;
      if (next.done < next.length) continue;
      next.done = 0;
      next.data += next.row;
      --next.rows;
    }
  }

  // Where the rows of a sliver begin, in the left operand and in the result.
  struct Sliver {
    const float* a[kSliver];
    float* c[kSliver];
  };

  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void Sum(const Block& block, const Sliver& sliver, const float* b,
                                         Upcoming& next, V* sums) {
    const int64_t a_step = block.a_step;
    const int64_t b_step = block.b_step;
    const float* a[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) a[i] = sliver.a[i];
    int64_t at = 0;
    const auto step = [&]() __attribute__((always_inline)) {
      // Keeps the compiler from moving each row's address on its own, and from loading so far
      // ahead that a sum loses its register.
      asm volatile("" : "+r"(at), "+r"(b) : : "memory");
      V row[kVectors];
#pragma unroll
      for (int j = 0; j < kVectors; ++j) row[j] = Load(b + j * kLanes);
#pragma unroll
      for (int i = 0; i < kRows * kVectors; ++i) sums[i] += a[i / kVectors][at] * row[i % kVectors];
      at += a_step;
      b += b_step;
    };
    int64_t left = block.k;
    for (; left >= kLine && next.rows > 0; left -= kLine) {
      AskFor(next);
#pragma unroll 4
      for (int64_t i = 0; i < kLine; ++i) step();
    }
#pragma unroll 4
    for (; left > 0; --left) step();
  }

  // Unless it is whole, the tile's last vector ends with the block.
  template <int kRows, int kVectors, bool kWhole>
  [[gnu::always_inline]] static void Tile(const Block& block, const Sliver& sliver, const float* b,
                                          int64_t column, Upcoming& next) {
    const int64_t wanted = column + (block.k <= kShallow ? kSliver * block.c.row : 0);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      for (int j = 0; j < kVectors * kLanes; j += kLine)
        __builtin_prefetch(sliver.c[i] + wanted + j, 1);
    }
    V sums[kRows * kVectors] = {};
    Sum<kRows, kVectors>(block, sliver, b, next, sums);
    float* out[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) out[i] = sliver.c[i] + column;
    const int64_t last = kWhole ? kLanes : block.n - column - (kVectors - 1) * kLanes;
    const auto each = [&](const auto& body) __attribute__((always_inline)) {
#pragma unroll
      for (int i = 0; i < kRows * kVectors; ++i)
        body(sums[i], i / kVectors, i % kVectors * kLanes,
             i % kVectors + 1 < kVectors ? kLanes : last);
    };
    if (block.c.accumulate)
      each(
          [&](V& sum, int64_t i, int64_t j, int64_t lanes) { sum += LoadSome(out[i] + j, lanes); });
    if (const float* bias = block.c.bias)
      each([&](V& sum, int64_t, int64_t j, int64_t lanes) {
        sum += LoadSome(bias + column + j, lanes);
      });
    if (block.c.relu) each([](V& sum, int64_t, int64_t, int64_t) { sum = sum < 0 ? V(0) : sum; });
    each([&](V& sum, int64_t i, int64_t j, int64_t lanes) { StoreSome(out[i] + j, sum, lanes); });
  }

  template <int kRows, int kVectors = Set::kVectors>
  [[gnu::noinline]] static void LastTile(const Block& block, const Sliver& sliver, const float* b,
                                         int64_t column, Upcoming& next) {
    if constexpr (kVectors > 1) {
      if (block.n - column <= (kVectors - 1) * kLanes)
        return LastTile<kRows, kVectors - 1>(block, sliver, b, column, next);
    }
    Tile<kRows, kVectors, false>(block, sliver, b, column, next);
  }

  // The rows from `first` to `end`, in slivers of kRows.
  template <int kRows>
  static void Slivers(const Block& block, int64_t first, int64_t end) {
    const int64_t lines = (kSliver * kPanel + block.n - 1) / block.n;
    const int64_t between = block.a_sliver - kSliver * block.a_row;
    Upcoming next = block.upcoming;
    const float* a = block.a + first / kSliver * between;
    for (int64_t i = first; i < end; i += kSliver, a += between) {
      Sliver sliver;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        sliver.a[r] = a + block.c.RowNumber(i + r) * block.a_row;
        sliver.c[r] = block.c.data + block.c.RowNumber(i + r) * block.c.row;
      }
      // The next sliver's rows are too short for the processor to foresee.
      if (block.upcoming.rows == 0 && block.a_step == 1)
        next = {a + between + block.c.RowNumber(i + kSliver) * block.a_row,
                Least(kSliver, block.m - i - kSliver), block.a_row, block.k, lines};
      const float* b = block.b;
      for (int64_t j = 0; j < block.n; j += kPanel, b += block.b_panel) {
        if (j + kPanel <= block.n) {
          Tile<kRows, Set::kVectors, true>(block, sliver, b, j, next);
        } else {
          LastTile<kRows>(block, sliver, b, j, next);
        }
      }
    }
  }

  static void Multiply(const Block& block) {
    using Function = void (*)(const Block&, int64_t, int64_t);
    constexpr Function kShort[] = {Slivers<1>, Slivers<2>, Slivers<3>, Slivers<4>, Slivers<5>};
    int64_t done = block.m / kSliver * kSliver;
    // One or two rows have too few sums to hide their latency, so they borrow two from the sliver
    // before.
    const bool borrows = done > 0 && block.m > done && block.m <= done + 2 &&
                         block.a_sliver == kSliver * block.a_row;
    Slivers<kSliver>(block, 0, borrows ? done - kSliver : done);
    if (borrows) {
      Slivers<kSliver - 2>(block, done - kSliver, done - 2);
      done -= 2;
    }
    if (done < block.m) kShort[block.m - done - 1](block, done, block.m);
  }

  static void PackPanels(Lines rows, int64_t k, int64_t n, float* to) {
    constexpr int64_t kRowsAtOnce = 8;
    for (int64_t first = 0; first < k; first += kRowsAtOnce) {
      for (int64_t j = 0; j < n; j += kPanel) {
        for (int64_t i = first; i < Least(k, first + kRowsAtOnce); ++i) {
          const float* from = rows[i] + j;
          const float* ahead = rows[i + kRowsAtOnce] + j;
          for (int64_t l = 0; l < kPanel; l += kLine) __builtin_prefetch(ahead + l, 0, 2);
          for (int64_t l = 0; l < kPanel && j + l < n; l += kLanes)
            Store(to + j * k + i * kPanel + l, LoadSome(from + l, n - j - l));
        }
      }
    }
  }

  static void PackSlivers(Lines rows, int64_t k, int64_t m, float* to) {
    constexpr int64_t kAhead = 12;
    for (int64_t i = 0; i < k; ++i, to += kSliver) {
      const float* from = rows[i];
      for (int64_t j = 0; j < m + kLine - 1; j += kLine) __builtin_prefetch(rows[i + kAhead] + j);
      // Eight floats are one move. The next row overwrites the last two.
      int64_t j = 0;
      for (; j + 8 <= m; j += kSliver)
        __builtin_memcpy(to + j * (k + 1), from + j, 8 * sizeof(float));
      for (; j + kSliver <= m; j += kSliver)
        __builtin_memcpy(to + j * (k + 1), from + j, kSliver * sizeof(float));
#pragma clang loop vectorize(disable) unroll(full)
      for (int64_t l = 0; l < kSliver - 1; ++l) {
        if (j + l < m) to[j * (k + 1) + l] = from[j + l];
      }
    }
  }

  // A piece's last move overlaps the one before.
  template <typename T, int64_t kEach>
  [[gnu::always_inline]] static void CopyPiecesBy(const float* from, int64_t from_step,
                                                  int64_t count, int64_t length, float* to,
                                                  int64_t to_step) {
    for (int64_t piece = 0; piece < count; ++piece) {
      const auto move = [&](int64_t i) __attribute__((always_inline)) {
        Store(
            to + piece * to_step + i,
            from != nullptr ? Vectors<Set>::template Load<T>(from + piece * from_step + i) : T(0));
        asm volatile("" ::: "memory");  // A call of memcpy would take longer than most pieces.
      };
#pragma nounroll
      for (int64_t i = 0; i + kEach < length; i += kEach) move(i);
      move(length - kEach);
    }
  }

  static void CopyPieces(const float* from, int64_t from_step, int64_t count, int64_t length,
                         float* to, int64_t to_step) {
    if (length >= kLanes)
      return CopyPiecesBy<V, kLanes>(from, from_step, count, length, to, to_step);
    if (length >= 4) return CopyPiecesBy<Four, 4>(from, from_step, count, length, to, to_step);
    if (length >= 1) CopyPiecesBy<float, 1>(from, from_step, count, length, to, to_step);
  }

  // Eight rows of four columns.
  [[gnu::always_inline]] static void TransposePiece(const float* from, int64_t from_row, float* to,
                                                    int64_t to_row) {
    const auto pair = [&](int64_t i) {
      return __builtin_shufflevector(Vectors<Set>::template Load<Four>(from + i * from_row),
                                     Vectors<Set>::template Load<Four>(from + (i + 4) * from_row),
                                     0, 1, 2, 3, 4, 5, 6, 7);
    };
    const auto low = [](auto x, auto y) {
      return __builtin_shufflevector(x, y, 0, 8, 1, 9, 4, 12, 5, 13);
    };
    const auto high = [](auto x, auto y) {
      return __builtin_shufflevector(x, y, 2, 10, 3, 11, 6, 14, 7, 15);
    };
    const auto a = low(pair(0), pair(2));
    const auto b = high(pair(0), pair(2));
    const auto c = low(pair(1), pair(3));
    const auto d = high(pair(1), pair(3));
    Store(to, low(a, c));
    Store(to + to_row, high(a, c));
    Store(to + 2 * to_row, low(b, d));
    Store(to + 3 * to_row, high(b, d));
  }

  // The last piece along each axis overlaps the one before.
  static void Transpose(const float* from, int64_t from_row, int64_t rows, int64_t columns,
                        float* to, int64_t to_row) {
    if (rows < 8 || columns < 4) {
      for (int64_t j = 0; j < columns; ++j) {
        for (int64_t i = 0; i < rows; ++i) to[j * to_row + i] = from[i * from_row + j];
      }
      return;
    }
    for (int64_t next = 0; next < rows; next += 8) {
      const int64_t i = Least(next, rows - 8);
      for (int64_t along = 0; along < columns; along += 4) {
        const int64_t j = Least(along, columns - 4);
        if (from_row > kLine) {
          const float* ahead = from + (i + 8 + along / 2 % 8) * from_row + along / kLine * kLine;
          __builtin_prefetch(ahead, 0, 2);
          __builtin_prefetch(ahead + from_row, 0, 2);
        }
        TransposePiece(from + i * from_row + j, from_row, to + j * to_row + i, to_row);
      }
    }
  }
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_VECTOR_PRODUCTS_H_
