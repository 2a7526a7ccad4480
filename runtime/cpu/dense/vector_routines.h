// The Routines, for vectors of any width. Only the files that define a set include this.

#ifndef RUNTIME_CPU_DENSE_VECTOR_ROUTINES_H_
#define RUNTIME_CPU_DENSE_VECTOR_ROUTINES_H_

#include "runtime/cpu/dense/routines.h"

namespace lockstep::runtime::dense {

// `Set` is a type of the including file's own, with kLanes and kVectors, the width of a tile.
template <typename Set>
class VectorRoutines {
 public:
  static constexpr Routines Table(const char* name) noexcept {
    return {name,
            kLanes,
            kPanel,
            Multiply,
            PackPanels,
            PackSlivers,
            Transpose,
            Softmax,
            SoftmaxGradient,
            Spread<4, InputRule>,
            Spread<2, GradientRule>,
            SpreadFilter,
            GatherOutput,
            GatherFilter,
            SumProducts,
            AddProducts};
  }

 private:
  static constexpr int64_t kLanes = Set::kLanes;
  static constexpr int64_t kPanel = kLanes * Set::kVectors;
  static constexpr float kInfinity = __builtin_inff();
  // NOLINTBEGIN(modernize-use-using): an alias would lose the attribute.
  typedef float V __attribute__((ext_vector_type(kLanes)));
  typedef int32_t Ints __attribute__((ext_vector_type(kLanes)));
  typedef float Four __attribute__((ext_vector_type(4)));
  // NOLINTEND(modernize-use-using)

  static int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }

  template <typename T = V>
  [[gnu::always_inline]] static T Load(const float* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof(T));
    return value;
  }
  template <typename T>
  [[gnu::always_inline]] static void Store(float* to, T value) {
    __builtin_memcpy(to, &value, sizeof(T));
  }

  [[gnu::always_inline]] static V LoadSome(const float* from, int64_t count) {
    if (count >= kLanes) return Load(from);
    float some[kLanes] = {};
    for (int64_t i = 0; i < count; ++i) some[i] = from[i];
    return Load(some);
  }
  [[gnu::always_inline]] static void StoreSome(float* to, V value, int64_t count) {
    if (count >= kLanes) return Store(to, value);
    float some[kLanes];
    Store(some, value);
    for (int64_t i = 0; i < count; ++i) to[i] = some[i];
  }

  // ------------------------------------------------------------------------------------ products

  [[gnu::always_inline]] static void Finish(const Result& c, float* to, const float* bias, V sum,
                                            int64_t count) {
    if (c.accumulate) sum += LoadSome(to, count);
    if (c.bias != nullptr) sum += LoadSome(bias, count);
    if (c.relu) sum = sum < 0 ? V(0) : sum;
    StoreSome(to, sum, count);
  }

  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void Tile(const Block& block, const float* a, const float* b,
                                          float* out, int64_t column) {
    V sums[kRows][kVectors] = {};
    const int64_t a_row = block.a_row;
    const int64_t a_step = block.a_step;
    const Result c = block.c;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      for (int j = 0; j < kVectors * kLanes; j += kLine) __builtin_prefetch(out + i * c.row + j, 1);
    }
#pragma unroll 4
    for (int64_t left = block.k; left > 0; --left, a += a_step, b += kPanel) {
      V row[kVectors];
#pragma unroll
      for (int j = 0; j < kVectors; ++j) row[j] = Load(b + j * kLanes);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int j = 0; j < kVectors; ++j) sums[i][j] += a[i * a_row] * row[j];
      }
    }
    const int64_t columns = block.n - column;
    const float* bias = c.bias != nullptr ? c.bias + column : out;
    if (columns >= kVectors * kLanes) {
#pragma unroll
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int64_t j = i % kVectors * kLanes;
        Finish(c, out + i / kVectors * c.row + j, bias + j, sums[i / kVectors][i % kVectors],
               kLanes);
      }
      return;
    }
    V spilled[kRows * kVectors];
#pragma unroll
    for (int i = 0; i < kRows * kVectors; ++i) spilled[i] = sums[i / kVectors][i % kVectors];
#pragma nounroll
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int64_t j = i % kVectors * kLanes;
      Finish(c, out + i / kVectors * c.row + j, bias + j, spilled[i], columns - j);
    }
  }

  template <int kRows, int kVectors = Set::kVectors>
  [[gnu::noinline]] static void FittingTile(const Block& block, const float* a, const float* b,
                                            float* out, int64_t column) {
    if constexpr (kVectors > 1) {
      if (block.n - column <= (kVectors - 1) * kLanes)
        return FittingTile<kRows, kVectors - 1>(block, a, b, out, column);
    }
    Tile<kRows, kVectors>(block, a, b, out, column);
  }

  static void Multiply(const Block& block) {
    using Function = void (*)(const Block&, const float*, const float*, float*, int64_t);
    constexpr Function kTiles[kSliver] = {FittingTile<1>, FittingTile<2>, FittingTile<3>,
                                          FittingTile<4>, FittingTile<5>, FittingTile<6>};
    const int64_t panels = (block.n + kPanel - 1) / kPanel;
    const int64_t lines_a_panel = ((block.k + kLine - 1) / kLine + panels - 1) / panels;
    const float* a = block.a;
    for (int64_t i = 0; i < block.m; i += kSliver, a += block.a_sliver) {
      const Function tile = kTiles[Least(kSliver, block.m - i) - 1];
      int64_t ahead = block.a_step == 1 && i + kSliver < block.m ? 0 : block.k;
      for (int64_t panel = 0; panel < panels; ++panel) {
        // Each tile asks for its share of the next sliver, whose rows are too short for the
        // processor to foresee.
        for (int64_t line = 0; line < lines_a_panel && ahead < block.k; ++line, ahead += kLine) {
          for (int64_t row = 0; row < kSliver; ++row)
            __builtin_prefetch(a + block.a_sliver + row * block.a_row + ahead, 0, 2);
        }
        tile(block, a, block.b + panel * block.b_panel,
             block.c.data + i * block.c.row + panel * kPanel, panel * kPanel);
      }
    }
  }

  static void PackPanels(const float* from, int64_t step, int64_t k, int64_t n, float* to) {
    constexpr int64_t kRowsAtOnce = 8;
    for (int64_t first = 0; first < k; first += kRowsAtOnce) {
      for (int64_t j = 0; j < n; j += kPanel) {
        for (int64_t i = first; i < Least(k, first + kRowsAtOnce); ++i) {
          for (int64_t l = 0; l < kPanel; l += kLine)
            __builtin_prefetch(from + (i + kRowsAtOnce) * step + j + l, 0, 2);
          for (int64_t l = 0; l < kPanel && j + l < n; l += kLanes)
            Store(to + j * k + i * kPanel + l, LoadSome(from + i * step + j + l, n - j - l));
        }
      }
    }
  }

  static void PackSlivers(const float* from, int64_t step, int64_t k, int64_t m, float* to) {
    constexpr int64_t kAhead = 12;
    for (int64_t i = 0; i < k; ++i, from += step, to += kSliver) {
      for (int64_t j = 0; j < m + kLine - 1; j += kLine)
        __builtin_prefetch(from + kAhead * step + j);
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

  // Eight rows of four columns.
  [[gnu::always_inline]] static void TransposePiece(const float* from, int64_t from_row, float* to,
                                                    int64_t to_row) {
    const auto pair = [&](int64_t i) {
      return __builtin_shufflevector(Load<Four>(from + i * from_row),
                                     Load<Four>(from + (i + 4) * from_row), 0, 1, 2, 3, 4, 5, 6, 7);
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

  // ------------------------------------------------------------------------------------- softmax

  // For x <= 0 or NaN: 2^n times the Taylor series of what is left.
  [[gnu::always_inline]] static V Exp(V x) {
    constexpr float kWhole =
        0x1.8p23F;  // Adding it rounds to an integer, which the low bits then hold.
    const V shifted = x * 1.44269504F + kWhole;
    const V n = shifted - kWhole;
    const V rest = x - n * 0.693359375F + n * 2.12194440e-4F;
    V sum = 1.0F / 5040;
    constexpr float kTerms[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
#pragma unroll
    for (const float term : kTerms) sum = sum * rest + term;
    const V power = __builtin_bit_cast(V, (__builtin_bit_cast(Ints, shifted) + 127) << 23);
    return x < -87.0F ? V(0) : sum * power;
  }

  [[gnu::always_inline]] static float Total(V x) {
    Four sums = 0;
#pragma unroll
    for (int64_t lane = 0; lane < kLanes; lane += 4)
      sums += Four{x[lane], x[lane + 1], x[lane + 2], x[lane + 3]};
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
  }

  // Of lanes that hold no NaN.
  [[gnu::always_inline]] static float Largest(V x) {
    const auto larger = [](auto a, auto b) { return a > b ? a : b; };
    Four most = {x[0], x[1], x[2], x[3]};
#pragma unroll
    for (int64_t lane = 4; lane < kLanes; lane += 4)
      most = larger(most, Four{x[lane], x[lane + 1], x[lane + 2], x[lane + 3]});
    return larger(larger(most[0], most[2]), larger(most[1], most[3]));
  }

  [[gnu::always_inline]] static V FirstLanes(V x, int64_t count, float rest) {
    Ints numbers;
    for (int32_t lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
    return count >= kLanes ? x : numbers < static_cast<int32_t>(count) ? x : V(rest);
  }

  // Each stage goes over all the rows, so that short ones do not wait for their own reductions.
  static void Softmax(const Scores& s, float* logarithms) {
    const auto [data, rows, row, seen, keys, scale, biases, bias_row] = s;
    float tops[kMostScoreRows];
    float totals[kMostScoreRows];
    for (int64_t r = 0; r < rows; ++r) {
      float* scores = data + r * row;
      const float* bias = biases != nullptr ? biases + r * bias_row : nullptr;
      const int64_t count = seen[r];
      V largest = -kInfinity;
      const auto take = [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
        const V score = FirstLanes(
            Load(scores + i) * scale +
                (bias != nullptr ? LoadSome(bias + i, lanes < kLanes ? keys - i : lanes) : V(0)),
            lanes, -kInfinity);
        Store(scores + i, score);
        largest = score > largest ? score : largest;
      };
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes) take(i, kLanes);
      if (i < count) take(i, count - i);
      const float top = Largest(largest);
      tops[r] = top == -kInfinity ? 0 : top;
    }
    for (int64_t r = 0; r < rows; ++r) {
      float* scores = data + r * row;
      V sums = 0;
      for (int64_t i = 0; i < seen[r]; i += kLanes) {
        const V weight = Exp(Load(scores + i) - tops[r]);
        Store(scores + i, weight);
        sums += weight;
      }
      totals[r] = Total(sums);
    }
    for (int64_t r = 0; r < rows; ++r) {
      float* scores = data + r * row;
      const float share = totals[r] == 0 ? 0 : 1 / totals[r];
      for (int64_t i = 0; i < keys; i += kLanes)
        Store(scores + i, i < seen[r] ? Load(scores + i) * share : V(0));
    }
    for (int64_t r = 0; logarithms != nullptr && r < rows; ++r)
      logarithms[r] = tops[r] + __builtin_logf(totals[r]);
  }

  static void SoftmaxGradient(const Scores& s, float* gradients) {
    const auto [data, rows, row, seen, keys, scale, biases, bias_row] = s;
    float means[kMostScoreRows];
    for (int64_t r = 0; r < rows; ++r) {
      const float* weights = data + r * row;
      const float* gradient = gradients + r * row;
      V sums = 0;
      int64_t i = 0;
      for (; i + kLanes <= keys; i += kLanes) sums += Load(weights + i) * Load(gradient + i);
      if (i < keys) sums += Load(weights + i) * FirstLanes(Load(gradient + i), keys - i, 0);
      means[r] = Total(sums);
    }
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t i = r * row; i < r * row + keys; i += kLanes)
        Store(gradients + i, Load(data + i) * (Load(gradients + i) - means[r]) * scale);
    }
  }

  // ------------------------------------------------------------------------------------ Winograd

  // Each gives term `i` along one axis.
  static V InputRule(const V* x, int i) {
    return i == 0 ? x[0] - x[2] : i == 1 ? x[1] + x[2] : i == 2 ? x[2] - x[1] : x[1] - x[3];
  }
  static V FilterRule(const V* x, int i) {
    return i == 0 ? x[0] : i == 3 ? x[2] : (x[0] + x[2] + (i == 1 ? x[1] : -x[1])) * 0.5F;
  }
  static V OutputRule(const V* x, int i) {
    return i == 0 ? x[0] + x[1] + x[2] : x[1] - x[2] - x[3];
  }
  // The transposes of the last two.
  static V GradientRule(const V* x, int i) {
    return i == 0 ? x[0] : i == 1 ? x[0] + x[1] : i == 2 ? x[0] - x[1] : -x[1];
  }
  static V TapRule(const V* x, int i) {
    return i == 1 ? (x[1] - x[2]) * 0.5F : (x[1] + x[2]) * 0.5F + x[i == 0 ? 0 : 3];
  }

  // Applies the rule along both axes of a square.
  template <int kIn, int kOut, auto kRule, typename From, typename To>
  [[gnu::always_inline]] static void Transform(const From& from, const To& to) {
    V half[kOut][kIn];
#pragma unroll
    for (int j = 0; j < kIn; ++j) {
      V column[kIn];
#pragma unroll
      for (int i = 0; i < kIn; ++i) column[i] = Load(from(i * kIn + j));
#pragma unroll
      for (int i = 0; i < kOut; ++i) half[i][j] = kRule(column, i);
    }
#pragma unroll
    for (int i = 0; i < kOut * kOut; ++i) Store(to(i), kRule(half[i / kOut], i % kOut));
  }

  template <int kIn, auto kRule>
  static void Spread(const float* const* pixels, int64_t count, float* to, int64_t term,
                     int64_t run, int64_t jump) {
    for (int64_t first = 0; first < count; first += run, to += jump) {
      for (int64_t c = 0; c < Least(run, count - first); c += kLanes) {
        Transform<kIn, 4, kRule>([&](int i) { return pixels[i] + first + c; },
                                 [&](int i) { return to + i * term + c; });
      }
    }
  }

  static void SpreadFilter(const float* taps, int64_t tap, int64_t count, float* to, int64_t term) {
    for (int64_t c = 0; c < count; c += kLanes)
      Transform<3, 4, FilterRule>([&](int i) { return taps + i * tap + c; },
                                  [&](int i) { return to + i * term + c; });
  }

  static void GatherOutput(const float* from, int64_t term, int64_t count, float* const* pixels) {
    for (int64_t c = 0; c < count; c += kLanes)
      Transform<4, 2, OutputRule>([&](int i) { return from + i * term + c; },
                                  [&](int i) { return pixels[i] + c; });
  }

  static void GatherFilter(const float* from, int64_t term, int64_t count, float* taps,
                           int64_t tap) {
    for (int64_t c = 0; c < count; c += kLanes)
      Transform<4, 3, TapRule>([&](int i) { return from + i * term + c; },
                               [&](int i) { return taps + i * tap + c; });
  }

  // ----------------------------------------------------------------------------------- depthwise

  // Calls `body` for blocks of a run, with their pixels and vectors as constants, the first pixel,
  // the
  // first channel, and the lanes of a vector that count.
  template <typename Body>
  [[gnu::always_inline]] static void ForBlocks(const PixelRun& run, const Body& body) {
    const auto across = [&]<int kPixels, int kVectors>(int64_t p) __attribute__((always_inline)) {
      int64_t c = 0;
      for (; c + kVectors * kLanes <= run.channels; c += kVectors * kLanes)
        body.template operator()<kPixels, kVectors>(p, c, kLanes);
      for (; c < run.channels; c += kLanes)
        body.template operator()<kPixels, 1>(p, c, run.channels - c);
    };
    int64_t p = 0;
    for (; p + 4 <= run.pixels; p += 4) across.template operator()<4, 2>(p);
    for (; p < run.pixels; ++p) across.template operator()<1, 4>(p);
  }

  // Asks for what the next block of pixels will need.
  template <int kPixels, int kVectors>
  [[gnu::always_inline]] static void PrefetchNext(const float* block, int64_t step) {
#pragma unroll
    for (int p = kPixels; p < 2 * kPixels; ++p) {
      for (int j = 0; j < kVectors * kLanes; j += kLine)
        __builtin_prefetch(block + p * step + j, 0, 2);
    }
  }

  static void SumProducts(const float* const* x, const float* const* y, const PixelRun& run,
                          float* out) {
    const auto [pixels, taps, channels, step] = run;
    ForBlocks(run, [=]<int kPixels, int kVectors>(int64_t p, int64_t c,
                                                  int64_t lanes) __attribute__((always_inline)) {
      V sums[kPixels * kVectors] = {};
      if (taps > 0) PrefetchNext<kPixels, kVectors>(x[taps - 1] + p * step + c, step);
      PrefetchNext<kPixels, kVectors>(out + p * channels + c, channels);
      for (int64_t i = 0; i < taps; ++i) {
        const float* from = x[i] + p * step + c;
#pragma unroll
        for (int j = 0; j < kPixels * kVectors; ++j) {
          const int64_t lane = j / kPixels * kLanes;
          sums[j] +=
              LoadSome(from + j % kPixels * step + lane, lanes) * LoadSome(y[i] + c + lane, lanes);
        }
      }
#pragma unroll
      for (int j = 0; j < kPixels * kVectors; ++j)
        StoreSome(out + (p + j % kPixels) * channels + c + j / kPixels * kLanes, sums[j], lanes);
    });
  }

  static void AddProducts(const float* const* x, const float* y, const PixelRun& run,
                          float* const* out) {
    const auto [pixels, taps, channels, step] = run;
    ForBlocks(run, [=]<int kPixels, int kVectors>(int64_t p, int64_t c,
                                                  int64_t lanes) __attribute__((always_inline)) {
      V factors[kPixels * kVectors];
      if (taps > 0) PrefetchNext<kPixels, kVectors>(x[taps - 1] + p * step + c, step);
      PrefetchNext<kPixels, kVectors>(y + p * channels + c, channels);
#pragma unroll
      for (int j = 0; j < kPixels * kVectors; ++j)
        factors[j] = LoadSome(y + (p + j % kPixels) * channels + c + j / kPixels * kLanes, lanes);
      for (int64_t i = 0; i < taps; ++i) {
        const float* from = x[i] + p * step + c;
        float* to = out[i] + c;
#pragma unroll
        for (int j = 0; j < kVectors; ++j) {
          V sum = LoadSome(to + j * kLanes, lanes);
#pragma unroll
          for (int k = 0; k < kPixels; ++k)
            sum += LoadSome(from + k * step + j * kLanes, lanes) * factors[j * kPixels + k];
          StoreSome(to + j * kLanes, sum, lanes);
        }
      }
    });
  }
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_CPU_DENSE_VECTOR_ROUTINES_H_
