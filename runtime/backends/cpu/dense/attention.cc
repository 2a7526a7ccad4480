// Attention, a block of queries at a time, so that their scores never leave the cache. The gradient
// computes the weights again. Keys before the first and after the last that a block can see are
// skipped. If there are too few heads for the threads, each is cut into several sets of blocks.

#include <cmath>
#include "runtime/backends/common/dropout.h"
#include "runtime/backends/cpu/dense/calls.h"
#include "runtime/backends/cpu/dense/gemm.h"
#include "runtime/backends/cpu/dense/zeros.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense {
namespace {

constexpr int64_t kQueries = 6 * kSliver;

// A bias this low leaves its key no weight beside one with an ordinary bias.
constexpr float kExcluded = -1e30F;

// How many tasks share the queries of a head.
int64_t CutsOf(const AttentionShape& s, int threads) {
  // Each packs the keys and the values for itself, which takes as long as so many queries.
  constexpr int64_t kPacking = 32;
  constexpr int64_t kMostTurns = 4;  // which bounds the memory for the gradients' parts
  constexpr double kWorthwhile = 0.9;
  const auto turns = [&](int64_t cuts) { return CeilDiv(s.batch * s.heads * cuts, threads); };
  const auto cost = [&](int64_t cuts) { return turns(cuts) * (s.queries / cuts + kPacking); };
  int64_t best = 1;
  for (int64_t cuts = 2; cuts * kPacking <= s.queries && turns(cuts) <= kMostTurns; ++cuts) {
    if (cost(cuts) < kWorthwhile * cost(best)) best = cuts;
  }
  return best;
}

class Attention final : public Call {
 public:
  Attention(const Team& team, const AttentionShape& shape)
      : routines_(team.routines),
        gemm_(routines_),
        s_(shape),
        threads_(team.ThreadsFor(4.0 * s_.batch * s_.heads * s_.queries * s_.keys * s_.width)),
        bias_row_(s_.bias_batch > 0 && !s_.bias_shared ? s_.keys : 0),
        alike_(!s_.causal && !s_.spans && bias_row_ == 0),
        cuts_(CutsOf(s_, threads_)),
        block_(BlockRows()),
        row_(OddLines(s_.keys)) {
    const int64_t scores = RoundUp(block_, kScoreGroup) * row_;
    Reserve(scores);
    keys_across_ = Reserve(gemm_.PackedFloats(s_.width, s_.keys));
    along_ = Reserve(gemm_.PackedFloats(s_.keys, s_.width));
    if (s_.dropout > 0) factors_ = Reserve(scores);
    if (s_.gradient) {
      values_across_ = Reserve(gemm_.PackedFloats(s_.width, s_.keys));
      slopes_ = Reserve(scores);
    }
    each_ = Reserve(0);
    Reserve((threads_ - 1) * each_);
    if (s_.gradient && members() > 1)
      parts_ = Reserve(2 * s_.batch * s_.heads * cuts_ * s_.keys * s_.width);
  }

  [[nodiscard]] std::string_view algorithm() const override { return "blocked attention"; }

 private:
  using Tensors = AttentionTensors<float*>;

  // One head of one row of the batch. What it lacks is null.
  struct Head {
    int64_t row, number;
    Matrix query, key, value;
    int64_t of_queries;  // its place in the result and in that one's gradient
    float* statistics;
    const float* bias = nullptr;
    const int32_t* spans = nullptr;
    const int64_t *query_segments = nullptr, *key_segments = nullptr;
    uint64_t stream = 0;
    int64_t cut = 0;
  };

  // The keys [first, end). If `uniform`, they all get the same score.
  struct Span {
    int64_t first, end;
    bool uniform = false;
  };

  // A block of queries, and the keys to which it gives any weight.
  struct Block {
    int64_t query, rows, key, keys;
  };

  [[nodiscard]] int64_t dense_row() const { return s_.heads * s_.width; }

  // The tasks that share a head of the keys.
  [[nodiscard]] int64_t members() const { return s_.group * cuts_; }

  [[nodiscard]] int64_t BlockRows() const {
    const int64_t most = !alike_ && s_.queries <= 2 * kMostScoreRows ? kQueries : kMostScoreRows;
    if (cuts_ == 1) return std::min(s_.queries, most);
    const int64_t blocks = RoundUp(CeilDiv(s_.queries, most), alike_ ? cuts_ : 2 * cuts_);
    return RoundUp(CeilDiv(s_.queries, blocks), kSliver);
  }

  // Blocks are dealt to the cuts forth and back, since later queries often see more keys.
  [[nodiscard]] bool Takes(const Head& head, int64_t query) const {
    const int64_t turn = query / block_ % (2 * cuts_);
    return std::min(turn, 2 * cuts_ - 1 - turn) == head.cut;
  }

  [[nodiscard]] Head HeadOf(const Tensors& t, int64_t item) const {
    const int64_t row = item / s_.heads;
    const int64_t number = item % s_.heads;
    const auto matrix = [&](const float* data, const Dims& strides, int64_t own) {
      return Matrix{data + row * strides[0] + own * strides[2], strides[1], 1};
    };
    Head head{row,
              number,
              matrix(t.query, s_.query_strides, number),
              matrix(t.key, s_.key_strides, number / s_.group),
              matrix(t.value, s_.value_strides, number / s_.group),
              row * s_.queries * dense_row() + number * s_.width,
              t.statistics + item * s_.queries};
    if (s_.bias_batch > 0) {
      head.bias = t.bias + (row % s_.bias_batch * s_.bias_heads + number % s_.bias_heads) *
                               s_.bias_rows() * s_.keys;
    }
    if (s_.spans) head.spans = reinterpret_cast<const int32_t*>(t.spans) + 2 * row * s_.queries;
    if (s_.dropout > 0) head.stream = reinterpret_cast<const uint64_t*>(t.streams)[row];
    if (!s_.segments) return head;
    const int64_t* asking = reinterpret_cast<const int64_t*>(t.query_segments) + row * s_.queries;
    const int64_t* asked = reinterpret_cast<const int64_t*>(t.key_segments) + row * s_.keys;
    // Most rows are one segment.
    if (std::count(asking, asking + s_.queries, *asked) < s_.queries ||
        std::count(asked, asked + s_.keys, *asked) < s_.keys) {
      head.query_segments = asking;
      head.key_segments = asked;
    }
    return head;
  }

  [[nodiscard]] Span SpanOf(const Head& head, int64_t query) const {
    Span span{0, s_.causal ? std::min(s_.keys, query + 1) : s_.keys};
    if (head.spans != nullptr) {
      const int32_t* own = head.spans + 2 * query;
      if (own[1] < 0) return {0, s_.keys, true};
      span = {std::max(own[0], 0), std::min<int64_t>(own[1], span.end)};
    }
    if (head.bias == nullptr || head.key_segments != nullptr) return span;
    int64_t end = span.end;
    const float* bias = head.bias + query * bias_row_;
    const auto excluded = [](float x) { return x <= kExcluded; };
    constexpr int kAtOnce = 8;
    for (; end >= span.first + kAtOnce; end -= kAtOnce) {
      int count = 0;
      for (int i = 0; i < kAtOnce; ++i) count += excluded(bias[end - kAtOnce + i]) ? 1 : 0;
      if (count < kAtOnce) break;
    }
    while (end > span.first && excluded(bias[end - 1])) --end;
    if (end > span.first && bias[end - 1] > kExcluded / 2) span.end = end;
    return span;
  }

  // A packed [width, keys] and a packed [keys, width], from the block's first key.
  [[nodiscard]] static Packed Across(const Packed& all, const Block& block) {
    return {all.data + block.key * all.depth, all.depth};
  }
  [[nodiscard]] Packed Along(const Packed& all, const Block& block) const {
    return {all.data + block.key * routines_.panel, all.depth};
  }

  [[nodiscard]] Scores ScoresAt(float* data, const Block& block) const {
    return {.data = data, .rows = block.rows, .row = row_, .keys = block.keys, .scale = s_.scale};
  }

  // Leaves the block's weights at the start of `own`, and dropout's factors in their place.
  Block Weigh(const Head& head, const Packed& keys, int64_t first, int64_t rows, float* own) const {
    std::array<Span, kMostScoreRows> spans;
    Block block{first, rows, s_.keys - 1, 1};
    for (int64_t i = 0; i < rows; ++i) {
      spans[i] = alike_ && i > 0 ? spans[0] : SpanOf(head, first + i);
      if (spans[i].first < spans[i].end) block.key = std::min(block.key, spans[i].first);
    }
    block.key -= block.key % routines_.panel;
    std::array<int64_t, kMostScoreRows> seen{};
    for (int64_t i = 0; i < rows; ++i) {
      if (spans[i].first < spans[i].end) seen[i] = spans[i].end - block.key;
      block.keys = std::max(block.keys, seen[i]);
    }
    gemm_.Multiply(head.query.From(first, 0), Across(keys, block),
                   {rows, RoundUp(block.keys, routines_.lanes), s_.width}, {own, row_});
    for (int64_t i = 0; i < rows; ++i) {
      float* scores = own + i * row_;
      std::fill_n(scores, std::min(spans[i].first - block.key, seen[i]), -INFINITY);
      for (int64_t j = 0; head.key_segments != nullptr && j < seen[i]; ++j) {
        if (head.key_segments[block.key + j] != head.query_segments[first + i])
          scores[j] = -INFINITY;
      }
    }
    Scores scores = ScoresAt(own, block);
    scores.seen = seen.data();
    scores.bias = head.bias == nullptr ? nullptr : head.bias + first * bias_row_ + block.key;
    scores.bias_row = bias_row_;
    routines_.softmax(scores, s_.gradient ? nullptr : head.statistics + first);
    for (int64_t i = 0; i < rows; ++i) {
      if (!spans[i].uniform) continue;
      std::fill_n(own + i * row_, s_.keys, 1.0F / s_.keys);
      if (!s_.gradient) head.statistics[first + i] = std::log(static_cast<float>(s_.keys));
    }
    if (s_.dropout > 0) {
      routines_.draw(scores,
                     {head.stream, (head.number * s_.queries + first) * s_.keys + block.key,
                      s_.keys, LeastDrawKept(s_.dropout), 1 / (1 - s_.dropout)},
                     own + factors_);
    }
    return block;
  }

  void Drop(float* scores, const Block& block, const float* own) const {
    if (s_.dropout > 0) routines_.drop(ScoresAt(scores, block), own + factors_);
  }

  // Padding leaves the last queries equal, and so their results, unless a mask or dropout tells
  // them apart.
  [[nodiscard]] int64_t DistinctQueries(const Head& head) const {
    int64_t count = s_.queries;
    if (!alike_ || s_.dropout > 0 || head.key_segments != nullptr || cuts_ > 1) return count;
    while (IsRepeated({head.query.data, s_.queries, head.query.row, s_.width}, count - 1)) --count;
    return count;
  }

  void Forward(const Head& head, float* out, float* own) const {
    const Packed keys = gemm_.Pack(head.key.Transposed(), s_.width, s_.keys, own + keys_across_);
    const Packed values = gemm_.Pack(head.value, s_.keys, s_.width, own + along_);
    const Result result{out + head.of_queries, dense_row()};
    const int64_t queries = DistinctQueries(head);
    for (int64_t first = 0; first < queries; first += block_) {
      if (!Takes(head, first)) continue;
      const Block block = Weigh(head, keys, first, std::min(block_, queries - first), own);
      Drop(own, block, own);
      gemm_.Multiply({own, row_, 1}, Along(values, block), {block.rows, s_.width, block.keys},
                     result.From(first, 0));
    }
    if (queries == s_.queries) return;
    routines_.copy_pieces(result.From(queries - 1, 0).data, 0, s_.queries - queries, s_.width,
                          result.From(queries, 0).data, result.row);
    std::fill(head.statistics + queries, head.statistics + s_.queries,
              head.statistics[queries - 1]);
  }

  // Padding leaves the last queries no gradient. They give none either, if all that they meet is
  // finite.
  [[nodiscard]] int64_t QueriesThatCount(const Head& head, const float* gradient) const {
    const Rows given = {gradient + head.of_queries, s_.queries, dense_row(), s_.width};
    int64_t count = s_.queries;
    while (count > 0 && IsEmpty(routines_, given, count - 1)) --count;
    const int64_t left = s_.queries - count;
    const bool safe = left > 0 && IsFinite(routines_, {head.statistics + count, 0, 1}, 1, left) &&
                      IsFinite(routines_, head.query.From(count, 0), left, s_.width) &&
                      IsFinite(routines_, head.key, s_.keys, s_.width) &&
                      IsFinite(routines_, head.value, s_.keys, s_.width);
    return safe ? count : s_.queries;
  }

  // Of one head of the keys or the values, in their `gradient`.
  [[nodiscard]] Result GradientOf(float* gradient, int64_t row, int64_t number) const {
    const int64_t stride = s_.gradient_row(s_.key_heads());
    return {gradient + row * s_.keys * stride + number * s_.width, stride, true};
  }

  // Members may be on different threads, so each leaves its own part of the keys' and then the
  // values' gradient. They are [batch, heads, cuts, 2, keys, width].
  [[nodiscard]] Result PartOf(float* workspace, int64_t item, int which) const {
    return {workspace + parts_ + (2 * item + which) * s_.keys * s_.width, s_.width, true};
  }

  void Backward(const Head& head, const Tensors& t, const Result& of_key, const Result& of_value,
                float* own) const {
    const Packed keys_across =
        gemm_.Pack(head.key.Transposed(), s_.width, s_.keys, own + keys_across_);
    const Packed values_across =
        gemm_.Pack(head.value.Transposed(), s_.width, s_.keys, own + values_across_);
    const Packed keys = gemm_.Pack(head.key, s_.keys, s_.width, own + along_);
    for (const Result& sums : {of_key, of_value})
      routines_.copy_pieces(nullptr, 0, s_.keys, s_.width, sums.data, sums.row);
    const int64_t stride = s_.gradient_row(s_.heads);
    const Result of_query{t.of_query + head.row * s_.queries * stride + head.number * s_.width,
                          stride};
    const int64_t queries = QueriesThatCount(head, t.gradient);
    routines_.copy_pieces(nullptr, 0, head.cut == 0 ? s_.queries - queries : 0, s_.width,
                          of_query.From(queries, 0).data, stride);
    float* slopes = own + slopes_;
    for (int64_t first = 0; first < queries; first += block_) {
      if (!Takes(head, first)) continue;
      const Block block = Weigh(head, keys_across, first, std::min(block_, queries - first), own);
      const Matrix given{t.gradient + head.of_queries + first * dense_row(), dense_row(), 1};
      gemm_.Multiply(given, Across(values_across, block),
                     {block.rows, RoundUp(block.keys, routines_.lanes), s_.width}, {slopes, row_});
      Drop(slopes, block, own);
      routines_.softmax_gradient(ScoresAt(own, block), slopes);
      Drop(own, block, own);
      gemm_.Multiply({slopes, row_, 1}, Along(keys, block), {block.rows, s_.width, block.keys},
                     of_query.From(first, 0));
      const Extents turned = {block.keys, s_.width, block.rows};
      gemm_.Multiply({slopes, 1, row_}, head.query.From(first, 0), turned,
                     of_key.From(block.key, 0));
      gemm_.Multiply({own, 1, row_}, given, turned, of_value.From(block.key, 0));
    }
  }

  // For some keys of one of [batch, key heads, 2].
  void AddUpParts(const Tensors& t, int64_t item, int64_t first, int64_t keys,
                  float* workspace) const {
    const int64_t group = item / 2;
    const int which = static_cast<int>(item % 2);
    float* total = PartOf(workspace, group * members(), which).From(first, 0).data;
    for (int64_t member = 1; member < members(); ++member) {
      const float* part = PartOf(workspace, group * members() + member, which).From(first, 0).data;
      std::transform(part, part + keys * s_.width, total, total, std::plus());
    }
    const Result to = GradientOf(which == 0 ? t.of_key : t.of_value, group / s_.key_heads(),
                                 group % s_.key_heads());
    routines_.copy_pieces(total, s_.width, keys, s_.width, to.From(first, 0).data, to.row);
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    const Tensors t = NameTensors(s_, tensors);
    BalancedFor(threads_, s_.batch * s_.heads * cuts_, [&](int thread, int64_t begin, int64_t end) {
      float* own = workspace + thread * each_;
      for (int64_t item = begin; item < end; ++item) {
        Head head = HeadOf(t, item / cuts_);
        head.cut = item % cuts_;
        if (!s_.gradient) {
          Forward(head, t.out, own);
        } else if (members() > 1) {
          Backward(head, t, PartOf(workspace, item, 0), PartOf(workspace, item, 1), own);
        } else {
          Backward(head, t, GradientOf(t.of_key, head.row, head.number),
                   GradientOf(t.of_value, head.row, head.number), own);
        }
      }
    });
    if (!s_.gradient || members() == 1) return;
    constexpr int64_t kKeysAtOnce = 32;
    const int64_t runs = CeilDiv(s_.keys, kKeysAtOnce);
    ForEach(threads_, 2 * s_.batch * s_.key_heads() * runs, [&](int, int64_t item) {
      const int64_t first = item % runs * kKeysAtOnce;
      AddUpParts(t, item / runs, first, std::min(kKeysAtOnce, s_.keys - first), workspace);
    });
  }

  const Routines& routines_;
  const Gemm gemm_;
  const AttentionShape s_;
  const int threads_;
  const int64_t bias_row_;  // a stride
  const bool alike_;        // all the queries have one span
  const int64_t cuts_, block_;
  const int64_t row_;  // of scores
  // Places in a thread's workspace, and its size.
  int64_t keys_across_ = 0, along_ = 0, factors_ = 0, values_across_ = 0, slopes_ = 0, each_ = 0;
  int64_t parts_ = 0;  // after all the threads' own
};

}  // namespace

std::shared_ptr<LibraryCall> PrepareAttention(const Team& team, const AttentionShape& shape) {
  return std::make_shared<Attention>(team, shape);
}

}  // namespace lockstep::runtime::dense
