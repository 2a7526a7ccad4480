// The innermost loops of products, convolutions and attention, compiled once for each instruction
// set.
//
// These files use nothing that is inline in the standard library, since the linker could then pick
// a copy with instructions that this processor lacks.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_ROUTINES_H_
#define RUNTIME_BACKENDS_CPU_DENSE_ROUTINES_H_

#include <cstdint>

namespace lockstep::runtime::dense {

// A product is made in tiles of a sliver's rows and a panel's columns, held in registers.
inline constexpr int64_t kSliver = 6;
// Every set's vectors divide this many floats.
inline constexpr int64_t kLine = 16;

// Rows in memory, `step` apart. With `picks`, only those with these numbers count. A list of picks
// ascends, and may be read kPicksAhead past its end.
inline constexpr int64_t kPicksAhead = 16;

struct Lines {
  [[gnu::always_inline]] const float* operator[](int64_t i) const {
    return data + (picks != nullptr ? picks[i] : i) * step;
  }

  const float* data;
  int64_t step;
  const int32_t* picks = nullptr;
};

struct Result {
  [[nodiscard]] Result From(int64_t i, int64_t j) const {
    return {
        data + (picks != nullptr ? 0 : i * row) + j, row,  accumulate,
        bias != nullptr ? bias + j : nullptr,        relu, picks != nullptr ? picks + i : nullptr};
  }
  // For the first or the last piece of the depth, or one between.
  [[nodiscard]] Result Part(bool first, bool last) const {
    return {data, row, accumulate || !first, last ? bias : nullptr, last && relu, picks};
  }
  [[nodiscard, gnu::always_inline]] int64_t RowNumber(int64_t i) const {
    return picks != nullptr ? picks[i] : i;
  }

  float* data;
  int64_t row;  // the stride of rows
  bool accumulate = false;
  const float* bias = nullptr;  // is added to each row
  bool relu = false;
  const int32_t* picks = nullptr;  // of its rows, and so of the left operand's
};

// Rows that will be read next. A product asks for them as it goes, since asking for many lines at
// once stalls as reading them does.
struct Upcoming {
  const float* data = nullptr;
  int64_t rows = 0, row = 0;  // their count and their stride
  int64_t length = 0;
  int64_t lines = 0;  // how many it asks for in kLine steps of a tile
  int64_t done = 0;   // of the first row
};

// [m, k] times [k, n].
struct Block {
  const float* a;
  int64_t a_row, a_step, a_sliver;  // strides
  const float* b;                   // [panels, k, panel], in whole vectors
  int64_t b_panel, b_step;          // strides
  Result c;
  int64_t m, n, k;
  Upcoming upcoming;  // if there are no rows, the next sliver of `a`
};

// A strip of a product whose left operand has many zeros: [m, word] times [word, kStrip vectors].
// Bit i of a row's mark is set unless its element i can be left out.
inline constexpr int kStrip = 8;

struct Strip {
  const float* a;
  int64_t a_row;
  const uint64_t* marks;
  uint64_t always;  // counts as set in every mark
  const float* b;
  Result c;
  int64_t m;
};

inline constexpr int64_t kMostScoreRows = 16 * kSliver;
inline constexpr int kScoreGroup = 4;

// Rows of attention's scores, each with room for whole vectors. Rows that see no keys fill the last
// group.
struct Scores {
  float* data;
  int64_t rows, row;    // their count and their stride
  const int64_t* seen;  // for each row, how many keys count; the others up to `keys` get no weight
  int64_t keys;
  float scale;
  const float* bias;  // may be null
  int64_t bias_row;
};

// Which of those scores' weights dropout keeps; see dropout.h.
struct Dropout {
  uint64_t stream;
  int64_t place, place_row;  // of the first weight, and the stride of rows
  int32_t least;             // of the draws that are kept
  float factor;
};

inline constexpr int64_t kPixels = 4;
inline constexpr int kWidestRun = 7, kWidestGroupedRun = 3;

// A few pixels of a depthwise convolution. Its taps come in runs of `width`, and a run reaches
// `width + kPixels - 1` pixels of the other tensor: tap t of pixel p reaches number p + t.
struct PixelBlock {
  float* const* pixels;
  const float* const* reached;  // by run
  float* const* taps;           // likewise
  int64_t runs, width;          // the width is odd
  int64_t channels;
  // A channel meets all the members of its group, and has taps for each. There are 1, 2, 4 or 8,
  // and fewer than a vector's lanes.
  int64_t members, member_step;
  int64_t repeats;                      // how many such blocks follow each other
  int64_t pixels_ahead, reached_ahead;  // from one to the next
};

// Winograd's, for tiles of `height` by 2 outputs, on channels in whole lines. A tile's terms lie
// `term` apart.
struct Transforms {
  int64_t height;
  // These leave each run of `run` channels `jump` after the one before.
  using Spread = void (*)(const float* const* pixels, int64_t count, float* to, int64_t term,
                          int64_t run, int64_t jump);
  Spread spread_input, spread_gradient;
  void (*spread_filter)(const float* taps, int64_t tap, int64_t count, float* to, int64_t term);
  void (*gather_output)(const float* from, int64_t term, int64_t count, float* const* pixels);
  void (*gather_filter)(const float* from, int64_t term, int64_t count, float* taps, int64_t tap);
};

struct Routines {
  const char* name;
  int64_t lanes;
  int64_t panel;
  int64_t word;  // the depth of a Strip

  void (*multiply)(const Block& block);
  // From [k, n] to Block::b.
  void (*pack_panels)(Lines from, int64_t k, int64_t n, float* to);
  // From [k, m] to [slivers, k + 1, kSliver].
  void (*pack_slivers)(Lines from, int64_t k, int64_t m, float* to);
  void (*transpose)(const float* from, int64_t from_row, int64_t rows, int64_t columns, float* to,
                    int64_t to_row);

  void (*multiply_strip)(const Strip& strip);
  // Marks what is not zero in [m, k]. The marks are [words, m].
  void (*mark)(Lines from, int64_t m, int64_t k, uint64_t* marks);
  // Whether `factor` times each element of [m, n] is zero.
  bool (*vanishes)(const float* from, int64_t row, int64_t m, int64_t n, float factor);

  // Copies `count` pieces of `length` floats, `from_step` and `to_step` apart. Null stands for
  // zeros.
  void (*copy_pieces)(const float* from, int64_t from_step, int64_t count, int64_t length,
                      float* to, int64_t to_step);

  // The first turns scores into weights, and gives the logarithms of their denominators unless that
  // is null. A row of -inf becomes zeros. The second takes weights, and a gradient that lies as
  // they do.
  void (*softmax)(const Scores& scores, float* logarithms);
  void (*softmax_gradient)(const Scores& weights, float* gradient);
  // Gives each weight 0 or the factor, in `factors`, which lies as the weights do.
  void (*draw)(const Scores& weights, const Dropout& dropout, float* factors);
  // Multiplies the scores by such factors.
  void (*drop)(const Scores& scores, const float* factors);

  Transforms square, tall;

  // For each channel, the first sets each pixel to the sum of its taps times what they reach. The
  // second adds to each tap the pixels times what it reaches from them.
  void (*sum_products)(const PixelBlock& block);
  void (*add_products)(const PixelBlock& block);
};

extern const Routines kPortable, kAvx2, kAvx512;

// The best that this processor runs.
const Routines& HostRoutines();

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_ROUTINES_H_
