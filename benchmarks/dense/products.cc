// The products of linear and recurrent layers.

#include "absl/strings/str_format.h"
#include "benchmarks/dense/operations.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::benchmarks {
namespace {

using runtime::CeilDiv;
using runtime::RoundUp;

// Gives each thread a product of its own: a share of the rows, or of the columns if those are more.
std::optional<Method> Divided(Bench& bench, const Library& library, const Product& whole, Way way) {
  struct Share {
    Multiply multiply;
    int64_t i, j;
  };
  const int threads = bench.team.threads;
  const bool by_rows = whole.m >= whole.n;
  const int64_t extent = by_rows ? whole.m : whole.n;
  const int64_t each = RoundUp(CeilDiv(extent, threads), runtime::dense::kLine);
  std::vector<Share> shares;
  std::string name;
  for (int64_t first = 0; first < extent; first += each) {
    Product part = whole;
    (by_rows ? part.m : part.n) = std::min(each, extent - first);
    const std::optional<Method> method = library.Prepare(part, way, 1, bench.arena);
    if (!method) return std::nullopt;
    name = method->name;
    shares.push_back({method->multiply, by_rows ? first : 0, by_rows ? 0 : first});
  }
  return Method{name + (by_rows ? ", split by rows" : ", split by columns"),
                [shares, whole, threads](float* a, float* b, float* c) {
                  runtime::ForEach(threads, std::ssize(shares), [&](int, int64_t item) {
                    const auto& [multiply, i, j] = shares[item];
                    multiply(a + whole.a.At(i, 0), b + whole.b.At(0, j), c + i * whole.c_row + j);
                  });
                }};
}

runtime::MatMulShape ShapeOf(const Product& p) {
  return {.m = p.m,
          .n = p.n,
          .k = p.k,
          .a_strides = {p.a.row, p.a.column},
          .b_strides = {p.b.row, p.b.column}};
}

Comparison Titled(const Product& p, std::vector<Tensor> tensors) {
  return {absl::StrFormat("m %d, n %d, k %d", p.m, p.n, p.k), 2.0 * p.m * p.n * p.k,
          std::move(tensors)};
}

void Rectify(std::span<float> values) {
  for (float& x : values) x = std::max(x, 0.0F);
}

void ClearPadding(const Linear& layer, std::span<float> gradient) {
  const int64_t sequences = layer.rows / layer.padded_to;
  for (int64_t i = 0; i < sequences; ++i) {
    // Long and short sequences alternate.
    const int64_t rank = i % 2 == 0 ? i / 2 : sequences - 1 - i / 2;
    const int64_t padding = layer.padded_to * 3 * rank / (4 * std::max<int64_t>(sequences - 1, 1));
    std::ranges::fill(
        gradient.first((i + 1) * layer.padded_to * layer.out).last(padding * layer.out), 0.0F);
  }
}

}  // namespace

Contender Ours(const std::shared_ptr<runtime::LibraryCall>& call, Arena& arena) {
  if (call == nullptr) throw std::runtime_error("a dense routine declines a shape of its table");
  auto* workspace = reinterpret_cast<std::byte*>(arena.Bytes(call->workspace_bytes()));
  return {kLockstep, std::string(call->algorithm()), [call, workspace](Addresses tensors) {
            absl::InlinedVector<std::byte*, 14> bytes;
            for (float* tensor : tensors) bytes.push_back(reinterpret_cast<std::byte*>(tensor));
            if (const absl::Status status = call->Run(bytes, workspace); !status.ok())
              throw std::runtime_error(status.ToString());
          }};
}

void EnterProducts(Bench& bench, const Product& product, std::span<const Way> ways, bool swapped,
                   Comparison& comparison) {
  constexpr double kLarge = 1e9;  // operations
  const bool large = comparison.operations > kLarge;
  for (const std::unique_ptr<Library>& library : bench.libraries) {
    const auto enter = [&](const std::optional<Method>& method) {
      if (!method) return;
      comparison.contenders.push_back(
          {library->column(), method->name, [multiply = method->multiply, swapped](Addresses t) {
             multiply(t[swapped ? 1 : 0], t[swapped ? 0 : 1], t[2]);
           }});
    };
    for (const Way way : ways) {
      const std::optional<Method> whole =
          library->Prepare(product, way, bench.team.threads, bench.arena);
      enter(whole);
      // A large product needs its operands packed, and a library with threads divides it well.
      if (!large || (library->column() == kXsmm && way != Way::kPlain))
        enter(Divided(bench, *library, product, way));
    }
  }
}

Comparison CompareLinear(Bench& bench, const Linear& layer, Direction direction) {
  const int64_t rows = layer.rows, in = layer.in, out = layer.out;
  const std::span<float> input = RandomFloats(bench.arena, rows * in, 1);
  const std::span<float> weight = RandomFloats(bench.arena, out * in, 2);
  const std::span<float> output = RandomFloats(bench.arena, rows * out, 3);  // or its gradient
  if (layer.after_relu) Rectify(input);
  if (layer.before_relu) Rectify(output);
  if (layer.padded_to > 0) ClearPadding(layer, output);

  Product product{};
  std::vector<Tensor> tensors;
  if (direction == Direction::Forward) {
    product = {rows, out, in, {in, 1}, {1, in}, out};
    tensors = {{input}, {.values = weight, .cold = true}, {.values = output, .result = true}};
  } else if (direction == Direction::InputGradient) {
    product = {rows, in, out, {out, 1}, {in, 1}, in};
    tensors = {{output}, {.values = weight, .cold = true}, {.values = input, .result = true}};
  } else {
    product = {out, in, rows, {1, out}, {in, 1}, in};
    tensors = {{output},
               {.values = input, .cold = true},
               {.values = weight, .cold = true, .result = true}};
  }
  Comparison comparison = Titled(product, std::move(tensors));
  comparison.contenders.push_back(
      Ours(runtime::dense::PrepareMatMul(bench.team, ShapeOf(product)), bench.arena));
  EnterProducts(bench, product, kWaysForNewWeights, false, comparison);
  return comparison;
}

Comparison CompareRecurrent(Bench& bench, int64_t m, int64_t n, int64_t k) {
  constexpr int64_t kStrip = runtime::kPackedStrip;
  const Product product = {m, n, k, {k, 1}, {n, 1}, n};
  const std::span<float> weight = RandomFloats(bench.arena, k * n, 2);
  float* strips = bench.arena.Floats(RoundUp(n, kStrip) * k).data();
  for (int64_t i = 0; i < k; ++i) {
    for (int64_t j = 0; j < n; ++j)
      strips[(j / kStrip * k + i) * kStrip + j % kStrip] = weight[i * n + j];
  }
  Comparison comparison = Titled(product, {{RandomFloats(bench.arena, m * k, 1)},
                                           {weight},
                                           {.values = bench.arena.Floats(m * n), .result = true}});
  runtime::MatMulShape shape = ShapeOf(product);
  shape.packed = true;
  const Contender ours = Ours(runtime::dense::PreparePackedMatMul(bench.team, shape), bench.arena);
  comparison.contenders.push_back({kLockstep, ours.method, [run = ours.run, strips](Addresses t) {
                                     run(std::array{t[0], strips, t[2]});
                                   }});
  EnterProducts(bench, product, std::array{Way::kPackedOnce, Way::kPlain}, false, comparison);
  return comparison;
}

}  // namespace lockstep::benchmarks
