// Attention from a library's products and oneDNN's softmax. As in Lockstep, each thread takes whole
// heads, a block of queries at a time, skips the keys that a block cannot see, and computes the
// weights again for the gradient.

#include <cmath>

#include "absl/strings/str_format.h"
#include "benchmarks/dense/onednn.h"
#include "benchmarks/dense/operations.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::benchmarks {
namespace {

// The places of the tensors. The forward pass has the first five.
enum : uint8_t { kQuery, kKey, kValue, kOut, kStatistics, kGradient, kOfQuery, kOfKey, kOfValue };

struct Recipe {
  int64_t block;  // of queries
  bool copies;    // a head's keys and values are first copied so that each product reads whole rows
  Way way;
};

// Takes the place of oneDNN's, which without AVX-512 has only a slow reference version.
__attribute__((target_clones("avx2", "default"))) void SoftmaxGradient(const float* weights,
                                                                       float* slopes, int64_t rows,
                                                                       int64_t keys) {
#pragma clang fp reassociate(on)
  for (int64_t i = 0; i < rows; ++i, weights += keys, slopes += keys) {
    float mean = 0;
    for (int64_t j = 0; j < keys; ++j) mean += weights[j] * slopes[j];
    for (int64_t j = 0; j < keys; ++j) slopes[j] = weights[j] * (slopes[j] - mean);
  }
}

// One thread's primitives and memory.
class Worker {
 public:
  Worker(const Attention& layer, bool gradient, const Library& library, const Recipe& recipe,
         Arena& arena)
      : s_(layer),
        gradient_(gradient),
        weights_(arena.Floats(recipe.block * s_.length).data()),
        slopes_(arena.Floats(recipe.block * s_.length).data()),
        across_(OperandOf(true, recipe.copies, arena)),
        along_(OperandOf(false, recipe.copies, arena)),
        values_across_(OperandOf(true, recipe.copies, arena)) {
    const auto prepare = [&](const Product& product) {
      std::optional<Method> method = library.Prepare(product, recipe.way, 1, arena);
      complete_ = complete_ && method;
      if (name_.empty() && method) name_ = method->name;
      return method ? method->multiply : nullptr;
    };
    for (int64_t first = 0; first < s_.length && complete_; first += recipe.block) {
      const int64_t rows = std::min(recipe.block, s_.length - first);
      const int64_t keys = s_.causal ? first + rows : s_.length;
      const Strides queries = {s_.query_row(), 1};
      const Layout scores({rows, keys}, kFloat, Tag::ab);
      const dnnl::softmax_forward::primitive_desc softmax(
          Engine(), dnnl::prop_kind::forward_training, dnnl::algorithm::softmax_accurate, scores,
          scores, 1, Attributes());
      Block block = {first,
                     rows,
                     keys,
                     prepare({rows, keys, s_.width, queries, across_.strides, keys}),
                     prepare({rows, s_.width, keys, {keys, 1}, along_.strides, s_.query_row()}),
                     {softmax, {DNNL_ARG_SRC, DNNL_ARG_DST}, arena}};
      if (gradient) {
        block.add_up = prepare({keys, s_.width, rows, {1, keys}, queries, s_.key_row(), true});
        block.softmax_gradient =
            Primitive(dnnl::softmax_backward::primitive_desc(
                          Engine(), dnnl::algorithm::softmax_accurate, scores, scores, scores, 1,
                          softmax, Attributes()),
                      {DNNL_ARG_DST, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_SRC}, arena);
        if (block.softmax_gradient->name().starts_with("ref")) block.softmax_gradient.reset();
      }
      blocks_.push_back(std::move(block));
    }
  }

  // Whether the library has all the products.
  [[nodiscard]] bool complete() const { return complete_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  // For one head of the keys, in one row of the batch.
  void Run(Addresses t, int64_t item) const {
    const auto [row, head] = std::div(item, s_.heads / s_.group);
    const int64_t of_keys = row * s_.length * s_.key_row() + head * s_.width;
    float* keys = across_.Of(t[kKey] + of_keys);
    float* along = along_.Of(t[gradient_ ? kKey : kValue] + of_keys);
    float* values = gradient_ ? values_across_.Of(t[kValue] + of_keys) : nullptr;
    for (int64_t i = 0; gradient_ && i < s_.length; ++i) {
      for (float* sums : {t[kOfKey], t[kOfValue]})
        std::fill_n(sums + of_keys + i * s_.key_row(), s_.width, 0.0F);
    }
    for (int64_t member = 0; member < s_.group; ++member) {
      for (const Block& block : blocks_) {
        const int64_t at = (row * s_.length + block.first) * s_.query_row() +
                           (head * s_.group + member) * s_.width;
        Weigh(block, t[kQuery] + at, keys);
        if (!gradient_) {
          block.mix(weights_, along, t[kOut] + at);
          continue;
        }
        block.score(t[kGradient] + at, values, slopes_);
        if (block.softmax_gradient) {
          (*block.softmax_gradient)({weights_, slopes_, slopes_});
        } else {
          SoftmaxGradient(weights_, slopes_, block.rows, block.keys);
        }
        block.mix(slopes_, along, t[kOfQuery] + at);
        block.add_up(slopes_, t[kQuery] + at, t[kOfKey] + of_keys);
        block.add_up(weights_, t[kGradient] + at, t[kOfValue] + of_keys);
      }
    }
  }

 private:
  // A head's keys or values as a product's B.
  struct Operand {
    float* Of(float* head) const {
      if (!reorder) return head;
      (*reorder)({head, copy});
      return copy;
    }

    Strides strides;
    std::optional<Primitive> reorder;
    float* copy = nullptr;
  };

  struct Block {
    int64_t first, rows, keys;
    Multiply score, mix;
    Primitive softmax;
    Multiply add_up;
    std::optional<Primitive> softmax_gradient;
  };

  // It is [width, length] if `across`, and otherwise [length, width].
  Operand OperandOf(bool across, bool copies, Arena& arena) const {
    const Strides given = across ? Strides{1, s_.key_row()} : Strides{s_.key_row(), 1};
    if (!copies) return {given};
    const int64_t rows = across ? s_.width : s_.length;
    const int64_t columns = across ? s_.length : s_.width;
    // Long rows are padded, or they would evict each other.
    const int64_t stride = across ? columns + runtime::dense::kLine : columns;
    return {{stride, 1},
            Reorder(Layout({rows, columns}, kFloat, {given.row, given.column}),
                    Layout({rows, columns}, kFloat, {stride, 1}), arena),
            arena.Floats(rows * stride).data()};
  }

  void Weigh(const Block& block, float* queries, float* keys) const {
    block.score(queries, keys, weights_);
    for (int64_t i = 0; s_.causal && i < block.rows; ++i) {
      float* scores = weights_ + i * block.keys;
      std::fill(scores + block.first + i + 1, scores + block.keys, -INFINITY);
    }
    block.softmax({weights_, weights_});
  }

  Attention s_;
  bool gradient_;
  float *weights_, *slopes_;
  Operand across_, along_, values_across_;
  std::vector<Block> blocks_;
  bool complete_ = true;
  std::string name_;
};

std::optional<Contender> HeadByHead(Bench& bench, const Attention& layer, bool gradient,
                                    const Library& library, const Recipe& recipe) {
  const runtime::LibraryThreads limit(1);
  const int threads = bench.team.threads;
  std::vector<Worker> workers;
  for (int thread = 0; thread < threads; ++thread) {
    if (!workers.emplace_back(layer, gradient, library, recipe, bench.arena).complete())
      return std::nullopt;
  }
  const std::string name = absl::StrFormat("%s, %d queries at a time%s", workers[0].name(),
                                           recipe.block, recipe.copies ? ", keys copied" : "");
  const int64_t items = layer.batch * layer.heads / layer.group;
  return Contender{library.column(), name,
                   [workers = std::move(workers), threads, items](Addresses t) {
                     runtime::BalancedFor(threads, items, [&](int thread, int64_t i, int64_t end) {
                       for (; i < end; ++i) workers[thread].Run(t, i);
                     });
                   }};
}

Contender OurAttention(Bench& bench, const Attention& layer, bool gradient) {
  const auto strides = [&](int64_t row) {
    return runtime::Dims{layer.length * row, row, layer.width, 1};
  };
  return Ours(
      runtime::dense::PrepareAttention(bench.team, {.dtype = plan::DType::F32,
                                                    .batch = layer.batch,
                                                    .heads = layer.heads,
                                                    .queries = layer.length,
                                                    .keys = layer.length,
                                                    .width = layer.width,
                                                    .causal = layer.causal,
                                                    .gradient = gradient,
                                                    .query_strides = strides(layer.query_row()),
                                                    .key_strides = strides(layer.key_row()),
                                                    .value_strides = strides(layer.key_row()),
                                                    .group = layer.group}),
      bench.arena);
}

// In the order of the places.
std::vector<Tensor> TensorsOf(Bench& bench, const Attention& layer, bool gradient) {
  Arena& arena = bench.arena;
  const int64_t places = layer.batch * layer.length;
  const int64_t queries = places * layer.query_row(), keys = places * layer.key_row();
  std::vector<Tensor> tensors = {{RandomFloats(arena, queries, 1), gradient},
                                 {RandomFloats(arena, keys, 2), gradient},
                                 {RandomFloats(arena, keys, 3), gradient},
                                 {arena.Floats(queries), gradient, !gradient},
                                 {arena.Floats(places * layer.heads), gradient}};
  if (!gradient) return tensors;
  std::array<float*, kGradient> addresses{};
  for (size_t i = 0; i < addresses.size(); ++i) addresses[i] = tensors[i].values.data();
  OurAttention(bench, layer, false).run(addresses);
  tensors.push_back({RandomFloats(arena, queries, 4)});
  for (const int64_t count : {queries, keys, keys})
    tensors.push_back({.values = arena.Floats(count), .result = true});
  return tensors;
}

}  // namespace

Comparison CompareAttention(Bench& bench, const Attention& layer, bool gradient) {
  Comparison comparison = {
      absl::StrFormat("%d×%d, %d heads of %d%s%s", layer.batch, layer.length, layer.heads,
                      layer.width, layer.group > 1 ? ", grouped" : "",
                      layer.causal ? ", causal" : ""),
      (gradient ? 8.0 : 4.0) * layer.batch * layer.length * layer.length * layer.query_row(),
      TensorsOf(bench, layer, gradient),
      {OurAttention(bench, layer, gradient)}};
  const auto enter = [&](std::optional<Contender> contender) {
    if (contender) comparison.contenders.push_back(std::move(*contender));
  };
  if (!gradient) enter(GraphAttention(layer, bench.arena));
  for (const std::unique_ptr<Library>& library : bench.libraries) {
    for (const int64_t block : {64, 128}) {
      for (const bool copies : {false, true})
        enter(HeadByHead(bench, layer, gradient, *library, {block, copies, Way::kPlain}));
    }
    enter(HeadByHead(bench, layer, gradient, *library, {128, false, Way::kOlder}));
  }
  return comparison;
}

}  // namespace lockstep::benchmarks
