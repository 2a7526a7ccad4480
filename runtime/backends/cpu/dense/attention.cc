// Attention, a block of queries at a time, so that their scores never leave the cache. The gradient
// computes the weights again. Keys after the last that a block can see are skipped.

#include "runtime/backends/cpu/dense/calls.h"
#include "runtime/backends/cpu/dense/gemm.h"
#include "runtime/backends/cpu/dense/zeros.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense {
namespace {

constexpr int64_t kQueries = 6 * kSliver;

// A bias this low leaves its key no weight beside one with an ordinary bias.
constexpr float kExcluded = -1e30F;

class Attention final : public Call {
 public:
  Attention(const Team& team, const AttentionShape& shape)
      : routines_(team.routines),
        gemm_(routines_),
        s_(shape),
        threads_(team.ThreadsFor(4.0 * s_.batch * s_.heads * s_.queries * s_.keys * s_.width)),
        bias_row_(s_.bias_batch > 0 && !s_.bias_shared ? s_.keys : 0),
        block_(std::min(s_.queries, (s_.causal || bias_row_ > 0) && s_.queries <= 2 * kMostScoreRows
                                        ? kQueries
                                        : kMostScoreRows)),
        row_(OddLines(s_.keys)) {
    Reserve(RoundUp(block_, kScoreGroup) * row_);
    keys_across_ = Reserve(gemm_.PackedFloats(s_.width, s_.keys));
    along_ = Reserve(gemm_.PackedFloats(s_.keys, s_.width));
    if (s_.gradient) {
      values_across_ = Reserve(gemm_.PackedFloats(s_.width, s_.keys));
      slopes_ = Reserve(RoundUp(block_, kScoreGroup) * row_);
    }
    each_ = Reserve(0);
    Reserve((threads_ - 1) * each_);
  }

  [[nodiscard]] std::string_view algorithm() const override { return "blocked attention"; }

 private:
  // One head of one row of the batch.
  struct Head {
    Matrix query, key, value;
    const float* bias;
    int64_t of_queries, of_keys;  // its place in dense tensors
    float* statistics;
  };

  [[nodiscard]] int64_t dense_row() const { return s_.heads * s_.width; }

  [[nodiscard]] Head HeadOf(std::span<float* const> tensors, int64_t item) const {
    const int64_t row = item / s_.heads;
    const int64_t head = item % s_.heads;
    const auto matrix = [&](const float* data, const Dims& strides) {
      return Matrix{data + row * strides[0] + head * strides[2], strides[1], 1};
    };
    const bool biased = s_.bias_batch > 0;
    return {matrix(tensors[0], s_.query_strides),
            matrix(tensors[1], s_.key_strides),
            matrix(tensors[2], s_.value_strides),
            biased ? tensors[3] + (row % s_.bias_batch * s_.bias_heads + head % s_.bias_heads) *
                                      s_.bias_rows() * s_.keys
                   : nullptr,
            row * s_.queries * dense_row() + head * s_.width,
            row * s_.keys * dense_row() + head * s_.width,
            tensors[biased ? 5 : 4] + item * s_.queries};
  }

  [[nodiscard]] int64_t KeysSeen(const Head& head, int64_t query) const {
    const int64_t most = s_.causal ? std::min(s_.keys, query + 1) : s_.keys;
    if (head.bias == nullptr) return most;
    int64_t seen = most;
    const float* bias = head.bias + query * bias_row_;
    const auto excluded = [](float x) { return x <= kExcluded; };
    constexpr int kAtOnce = 8;
    for (; seen >= kAtOnce; seen -= kAtOnce) {
      int count = 0;
      for (int i = 0; i < kAtOnce; ++i) count += excluded(bias[seen - kAtOnce + i]) ? 1 : 0;
      if (count < kAtOnce) break;
    }
    while (seen > 0 && excluded(bias[seen - 1])) --seen;
    return seen > 0 && bias[seen - 1] > kExcluded / 2 ? seen : most;
  }

  // Leaves the block's weights at the start of `own`, and returns how many keys have any.
  int64_t Weigh(const Head& head, const Packed& keys, int64_t first, int64_t rows,
                float* own) const {
    std::array<int64_t, kMostScoreRows> seen{};
    const bool alike = !s_.causal && bias_row_ == 0;
    for (int64_t i = 0; i < rows; ++i)
      seen[i] = alike && i > 0 ? seen[0] : KeysSeen(head, first + i);
    const int64_t count = *std::max_element(seen.begin(), seen.begin() + rows);
    gemm_.Multiply(head.query.From(first, 0), keys,
                   {rows, RoundUp(count, routines_.lanes), s_.width}, {own, row_});
    routines_.softmax({own, rows, row_, seen.data(), count, s_.scale,
                       head.bias == nullptr ? nullptr : head.bias + first * bias_row_, bias_row_},
                      s_.gradient ? nullptr : head.statistics + first);
    return count;
  }

  void Forward(const Head& head, float* out, float* own) const {
    const Packed keys = gemm_.Pack(head.key.Transposed(), s_.width, s_.keys, own + keys_across_);
    const Packed values = gemm_.Pack(head.value, s_.keys, s_.width, own + along_);
    for (int64_t first = 0; first < s_.queries; first += block_) {
      const int64_t rows = std::min(block_, s_.queries - first);
      const int64_t count = Weigh(head, keys, first, rows, own);
      gemm_.Multiply({own, row_, 1}, values, {rows, s_.width, count},
                     {out + head.of_queries + first * dense_row(), dense_row()});
    }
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

  // `gradients` are of the result, the query, the key and the value.
  void Backward(const Head& head, std::span<float* const> gradients, float* own) const {
    const Packed keys_across =
        gemm_.Pack(head.key.Transposed(), s_.width, s_.keys, own + keys_across_);
    const Packed values_across =
        gemm_.Pack(head.value.Transposed(), s_.width, s_.keys, own + values_across_);
    const Packed keys = gemm_.Pack(head.key, s_.keys, s_.width, own + along_);
    const Result of_key{gradients[2] + head.of_keys, dense_row(), true};
    const Result of_value{gradients[3] + head.of_keys, dense_row(), true};
    for (float* sums : {of_key.data, of_value.data})
      routines_.copy_pieces(nullptr, 0, s_.keys, s_.width, sums, dense_row());
    const int64_t queries = QueriesThatCount(head, gradients[0]);
    routines_.copy_pieces(nullptr, 0, s_.queries - queries, s_.width,
                          gradients[1] + head.of_queries + queries * dense_row(), dense_row());
    float* slopes = own + slopes_;
    for (int64_t first = 0; first < queries; first += block_) {
      const int64_t rows = std::min(block_, queries - first);
      const int64_t count = Weigh(head, keys_across, first, rows, own);
      const int64_t place = head.of_queries + first * dense_row();
      const Matrix given{gradients[0] + place, dense_row(), 1};
      gemm_.Multiply(given, values_across, {rows, RoundUp(count, routines_.lanes), s_.width},
                     {slopes, row_});
      routines_.softmax_gradient(
          {.data = own, .rows = rows, .row = row_, .keys = count, .scale = s_.scale}, slopes);
      gemm_.Multiply({slopes, row_, 1}, keys, {rows, s_.width, count},
                     {gradients[1] + place, dense_row()});
      gemm_.Multiply({slopes, 1, row_}, head.query.From(first, 0), {count, s_.width, rows}, of_key);
      gemm_.Multiply({own, 1, row_}, given, {count, s_.width, rows}, of_value);
    }
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    BalancedFor(threads_, s_.batch * s_.heads, [&](int thread, int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        if (s_.gradient) {
          Backward(HeadOf(tensors, item), tensors.last(4), workspace + thread * each_);
        } else {
          Forward(HeadOf(tensors, item), tensors[tensors.size() - 2], workspace + thread * each_);
        }
      }
    });
  }

  const Routines& routines_;
  const Gemm gemm_;
  const AttentionShape s_;
  const int threads_;
  const int64_t bias_row_;  // a stride
  const int64_t block_;
  const int64_t row_;  // of scores
  // Places in a thread's workspace, and its size.
  int64_t keys_across_ = 0, along_ = 0, values_across_ = 0, slopes_ = 0, each_ = 0;
};

}  // namespace

std::shared_ptr<LibraryCall> PrepareAttention(const Team& team, const AttentionShape& shape) {
  return std::make_shared<Attention>(team, shape);
}

}  // namespace lockstep::runtime::dense
