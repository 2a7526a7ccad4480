// Fused attention and its gradient, against the definition in double precision.

#include <algorithm>
#include <cmath>
#include "tests/conformance/bench.h"

namespace lockstep::runtime {
namespace {

struct Operands {
  Values query, key, value, bias, gradient;
};

struct Results {
  Values out, statistics, query, key, value;
};

Values Small(int64_t count, int64_t salt) {
  Values values = RandomValues(count + salt);
  values.resize(count);
  for (float& value : values) value /= 4;
  return values;
}

void AttendOnce(const AttentionShape& s, const Operands& in, const Dims& at, Results& out) {
  const auto row = [&](int64_t places, int64_t place) {
    return ((at[0] * places + place) * s.heads + at[1]) * s.width;
  };
  const auto dot = [&](const Values& a, int64_t i, const Values& b, int64_t j) {
    double total = 0;
    for (int64_t d = 0; d < s.width; ++d) total += a[i + d] * b[j + d];
    return total;
  };
  const auto add = [&](Values& to, int64_t i, double factor, const Values& from, int64_t j) {
    for (int64_t d = 0; d < s.width; ++d) to[i + d] += static_cast<float>(factor * from[j + d]);
  };
  const int64_t q = row(s.queries, at[2]);
  std::vector<double> weights(s.causal ? std::min(s.keys, at[2] + 1) : s.keys);
  double total = 0;
  for (int64_t j = 0; j < std::ssize(weights); ++j) {
    const double bias = s.bias_batch == 0
                            ? 0
                            : in.bias[(at[0] * s.bias_rows() + at[2] % s.bias_rows()) * s.keys + j];
    total += weights[j] = std::exp(s.scale * dot(in.query, q, in.key, row(s.keys, j)) + bias);
  }
  out.statistics.push_back(static_cast<float>(std::log(total)));
  for (int64_t j = 0; j < std::ssize(weights); ++j)
    add(out.out, q, weights[j] / total, in.value, row(s.keys, j));
  for (int64_t j = 0; j < std::ssize(weights); ++j) {
    const int64_t k = row(s.keys, j);
    const double score = s.scale * weights[j] / total *
                         (dot(in.gradient, q, in.value, k) - dot(in.gradient, q, out.out, q));
    add(out.value, k, weights[j] / total, in.gradient, q);
    add(out.query, q, score, in.key, k);
    add(out.key, k, score, in.query, q);
  }
}

// Within a few roundings, at the scale of the largest.
void ExpectNear(const Values& got, const Values& expected, const char* name) {
  const float scale =
      std::abs(std::ranges::max(expected, {}, [](float value) { return std::abs(value); }));
  EXPECT_THAT(
      got, testing::Pointwise(testing::FloatNear(scale * (OnGpu() ? 0x1p-6F : 0x1p-19F)), expected))
      << name;
}

// The last `padded` queries of the batch get no gradient.
void CheckAttention(AttentionShape s, int64_t padded = 0) {
  Bench bench;
  s.scale = 0.25;
  s.dtype = OnGpu() ? plan::DType::BF16 : plan::DType::F32;
  s.query_strides = {s.queries * s.heads * s.width, s.heads * s.width, s.width, 1};
  s.key_strides = s.value_strides = {s.keys * s.heads * s.width, s.heads * s.width, s.width, 1};
  const int64_t queries = s.batch * s.query_strides[0];
  const int64_t keys = s.batch * s.key_strides[0];
  Operands in{Small(queries, 0), Small(keys, 1), Small(keys, 2),
              Small(s.bias_batch * s.bias_rows() * s.keys, 3), Small(queries, 4)};
  std::fill_n(in.gradient.rbegin(), padded * s.query_strides[1], 0.0F);
  Results want{Values(queries), {}, Values(queries), Values(keys), Values(keys)};
  for (int64_t i = 0; i < queries / s.width; ++i)
    AttendOnce(s, in, Unravel(i, {s.batch, s.heads, s.queries}), want);

  std::vector tensors = {bench.Put(in.query, s.dtype), bench.Put(in.key, s.dtype),
                         bench.Put(in.value, s.dtype)};
  if (s.bias_batch > 0) tensors.push_back(bench.Put(in.bias, s.dtype));
  const size_t first = tensors.size();
  tensors.insert(tensors.end(),
                 {bench.Allocate(4 * queries), bench.Allocate(4 * queries / s.width)});
  bench.Run(s, tensors);
  ExpectNear(bench.Get(tensors[first], queries, s.dtype), want.out, "the result");
  ExpectNear(bench.Get(tensors[first + 1], queries / s.width), want.statistics, "the statistics");
  s.gradient = true;
  tensors.insert(tensors.end(), {bench.Put(in.gradient, s.dtype), bench.Allocate(4 * queries),
                                 bench.Allocate(4 * keys), bench.Allocate(4 * keys)});
  bench.Run(s, tensors);
  ExpectNear(bench.Get(tensors[first + 3], queries, s.dtype), want.query, "the query's gradient");
  ExpectNear(bench.Get(tensors[first + 4], keys, s.dtype), want.key, "the key's gradient");
  ExpectNear(bench.Get(tensors[first + 5], keys, s.dtype), want.value, "the value's gradient");
}

TEST(Attention, Plain) {
  CheckAttention({.batch = 2, .heads = 3, .queries = 5, .keys = 70, .width = 16});
}
TEST(Attention, Padded) {
  CheckAttention({.batch = 3, .heads = 2, .queries = 40, .keys = 21, .width = 16}, 40 + 13);
}
TEST(Attention, Causal) {
  CheckAttention({.batch = 1, .heads = 2, .queries = 67, .keys = 67, .width = 64, .causal = true});
}
TEST(Attention, Biased) {
  CheckAttention({.batch = 2,
                  .heads = 2,
                  .queries = 64,
                  .keys = 64,
                  .width = 32,
                  .bias_batch = 2,
                  .bias_heads = 1});
}
TEST(Attention, BiasedAlikeForAllQueries) {
  if (OnGpu()) GTEST_SKIP() << "only float32 shares a bias";
  CheckAttention({.batch = 2,
                  .heads = 2,
                  .queries = 101,
                  .keys = 37,
                  .width = 32,
                  .bias_batch = 2,
                  .bias_heads = 1,
                  .bias_shared = true});
}

}  // namespace

}  // namespace lockstep::runtime
