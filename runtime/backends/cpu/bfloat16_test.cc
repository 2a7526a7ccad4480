// Both routes for bfloat16, against float64. The operands are small integers, so sums in float32
// are exact in any order, and a result is right only if it was rounded once.

#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "oneapi/dnnl/dnnl.hpp"
#include "runtime/backends/cpu/cpu_device.h"
#include "runtime/plan/elements.h"
#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {

using Kind = plan::ConvolutionKind;
using Values = std::vector<double>;

constexpr auto kHalf = plan::DType::BF16;

// Memory that starts as NaNs, as do the bytes after it, which nothing may change.
class Block {
 public:
  explicit Block(int64_t bytes) : bytes_(bytes), lines_(bytes / sizeof(Line) + 8) {
    std::ranges::fill(all(), kUnset);
  }
  explicit Block(const Values& values) : Block(std::ssize(values) * int64_t{sizeof(BFloat16)}) {
    std::ranges::transform(values, halves(), [](double x) { return BFloat16(x); });
  }

  std::byte* data() { return all().data(); }
  BFloat16* halves() { return reinterpret_cast<BFloat16*>(data()); }
  bool overrun() {
    return std::ranges::any_of(all().subspan(bytes_), [](std::byte x) { return x != kUnset; });
  }

 private:
  struct alignas(kBlockAlignment) Line {
    std::array<std::byte, kBlockAlignment> bytes;
  };
  static constexpr std::byte kUnset{0xff};

  std::span<std::byte> all() { return std::as_writable_bytes(std::span(lines_)); }

  int64_t bytes_;
  std::vector<Line> lines_;
};

// Where each element of a tensor lies, in row-major order.
std::vector<int64_t> Places(const Dims& shape, const Dims& strides) {
  std::vector<int64_t> places = {0};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    for (const int64_t place : std::exchange(places, {})) {
      for (int64_t i = 0; i < shape[axis]; ++i) places.push_back(place + i * strides[axis]);
    }
  }
  return places;
}

Dims Matrices(Dims batch, int64_t rows, int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

MatMulShape Product(const Dims& batch, int64_t m, int64_t n, int64_t k, const Dims& a,
                    const Dims& b) {
  return {kHalf, batch, m, n, k, a, b};
}

ConvolutionShape Convolution(const Dims& input, const Dims& filter, int64_t stride = 1,
                             int64_t padding = 0, int64_t dilation = 1) {
  const size_t axes = input.size() - 2;
  Dims output = input;
  output.back() = filter[0];
  for (size_t axis = 1; axis <= axes; ++axis)
    output[axis] = (input[axis] + 2 * padding - (filter[axis + 1] - 1) * dilation - 1) / stride + 1;
  return {.dtype = kHalf,
          .input = input,
          .filter = filter,
          .output = output,
          .strides = Dims(axes, stride),
          .padding = Dims(axes, padding),
          .dilations = Dims(axes, dilation),
          .groups = input.back() / filter[1]};
}

// The input's pixel that a tap of the window reads for a pixel of the output, or -1 in the padding.
int64_t PixelRead(const ConvolutionShape& shape, int64_t pixel, int64_t tap) {
  int64_t read = 0;
  int64_t stride = 1;
  for (size_t axis = shape.strides.size(); axis > 0; --axis) {
    const int64_t at = pixel % shape.output[axis] * shape.strides[axis - 1] +
                       tap % shape.filter[axis + 1] * shape.dilations[axis - 1] -
                       shape.padding[axis - 1];
    if (at < 0 || at >= shape.input[axis]) return -1;
    read += at * stride;
    stride *= shape.input[axis];
    pixel /= shape.output[axis];
    tap /= shape.filter[axis + 1];
  }
  return read + pixel * stride;
}

bool OneDnnMayUse(dnnl_cpu_isa_t isa) { return (dnnl_get_effective_cpu_isa() & isa) == isa; }

// The parameters are the route and the number of threads.
class BFloat16Calls : public testing::TestWithParam<std::tuple<BFloat16Route, int>> {
 protected:
  int64_t Pick(const Dims& choices) { return choices[random_() % choices.size()]; }

  Values Random(int64_t count) {
    Values values(count);
    for (double& value : values) value = static_cast<int>(random_() % 31) - 15;
    return values;
  }

  // A tensor with NaNs between its elements.
  Values RandomAt(const std::vector<int64_t>& places) {
    const Values elements = Random(std::ssize(places));
    Values values(places.back() + 1, NAN);
    for (size_t i = 0; i < places.size(); ++i) values[places[i]] = elements[i];
    return values;
  }

  template <typename Shape>
  void ExpectResult(const Shape& shape, const std::vector<Values>& operands,
                    const Values& expected) {
    const auto call = device_->Prepare(shape);
    ASSERT_OK(call);
    SCOPED_TRACE((*call)->algorithm());
    EXPECT_THAT(std::string((*call)->algorithm()), testing::Not(testing::HasSubstr("ref")));
    std::vector<Block> blocks(operands.begin(), operands.end());
    Block& result = blocks.emplace_back(Values(expected.size(), -999));
    std::vector<std::byte*> tensors;
    tensors.reserve(blocks.size());
    for (Block& block : blocks) tensors.push_back(block.data());
    Block workspace((*call)->workspace_bytes());
    ASSERT_OK((*call)->Run(tensors, workspace.data()));
    EXPECT_FALSE(workspace.overrun());
    EXPECT_FALSE(result.overrun());
    for (size_t i = 0; i < expected.size(); ++i) {
      const auto got = static_cast<float>(result.halves()[i]);
      const auto wanted = static_cast<float>(BFloat16(expected[i]));
      ASSERT_TRUE(got == wanted || (std::isnan(got) && std::isnan(wanted)))
          << "element " << i << " is " << got << ", not " << wanted;
    }
  }

  void Check(const MatMulShape& s) {
    SCOPED_TRACE(absl::StrCat("[", absl::StrJoin(s.batch, ","), "] m ", s.m, " n ", s.n, " k ", s.k,
                              " a ", absl::StrJoin(s.a_strides, ","), " b ",
                              absl::StrJoin(s.b_strides, ","), s.bias ? " bias" : ""));
    const std::vector<int64_t> a = Places(Matrices(s.batch, s.m, s.k), s.a_strides);
    const std::vector<int64_t> b = Places(Matrices(s.batch, s.k, s.n), s.b_strides);
    std::vector<Values> operands = {RandomAt(a), RandomAt(b)};
    if (s.bias) operands.push_back(Random(s.n));
    Values out(ElementsOf(s.batch) * s.m * s.n);
    for (int64_t at = 0; at < std::ssize(out); ++at) {
      const int64_t row = at / s.n;
      const int64_t column = at % s.n;
      for (int64_t i = 0; i < s.k; ++i) {
        out[at] +=
            operands[0][a[row * s.k + i]] * operands[1][b[(row / s.m * s.k + i) * s.n + column]];
      }
      if (s.bias) out[at] += operands[2][column];
      if (s.relu) out[at] = std::max(out[at], 0.0);
    }
    ExpectResult(s, operands, out);
  }

  void Check(ConvolutionShape s, std::initializer_list<Kind> kinds = {
                                     Kind::Forward, Kind::InputGradient, Kind::FilterGradient}) {
    SCOPED_TRACE(absl::StrCat(absl::StrJoin(s.input, ","), " by ", absl::StrJoin(s.filter, ","),
                              " stride ", s.strides[0], " padding ", s.padding[0], " dilation ",
                              s.dilations[0]));
    const Values input = Random(ElementsOf(s.input));
    const Values filter = Random(ElementsOf(s.filter));
    const Values output = Random(ElementsOf(s.output));
    Values forward(output.size());
    Values of_input(input.size());
    Values of_filter(filter.size());
    const int64_t outs = s.filter[0];
    const int64_t ins = s.filter[1];
    const int64_t taps = std::ssize(filter) / outs / ins;
    for (int64_t o = 0; o < std::ssize(output); ++o) {
      const int64_t group = o % outs / (outs / s.groups);
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t pixel = PixelRead(s, o / outs, tap);
        for (int64_t channel = 0; pixel >= 0 && channel < ins; ++channel) {
          const int64_t i = (pixel * s.groups + group) * ins + channel;
          const int64_t f = (o % outs * ins + channel) * taps + tap;
          forward[o] += input[i] * filter[f];
          of_input[i] += filter[f] * output[o];
          of_filter[f] += input[i] * output[o];
        }
      }
    }
    for (const Kind kind : kinds) {
      SCOPED_TRACE(plan::EnumNameConvolutionKind(kind));
      s.kind = kind;
      if (kind == Kind::Forward) ExpectResult(s, {input, filter}, forward);
      if (kind == Kind::InputGradient) ExpectResult(s, {filter, output}, of_input);
      if (kind == Kind::FilterGradient) ExpectResult(s, {input, output}, of_filter);
    }
  }

  // The strides of matrices whose axes lie in any order, with gaps and broadcasts here and there.
  Dims RandomStrides(const Dims& shape) {
    const size_t row = shape.size() - 2;
    std::vector<size_t> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (random_() % 2 == 0) std::swap(order[0], order[1]);
    if (random_() % 2 == 0) std::shuffle(order.begin() + 1, order.end(), random_);
    Dims strides(shape.size());
    int64_t stride = 1;
    for (const size_t axis : order) {
      if ((axis < row || (shape[axis] == 1 && axis != order[0])) && random_() % 4 == 0) continue;
      strides[axis] = stride;
      stride = stride * shape[axis] + (random_() % 5 == 0 ? 3 : 0);
    }
    return strides;
  }

  const std::unique_ptr<Device> device_ =
      *OpenCpuDevice(std::get<int>(GetParam()), std::get<BFloat16Route>(GetParam()));
  // With --gtest_shuffle and --gtest_repeat, each round draws other shapes.
  std::mt19937 random_{static_cast<uint32_t>(testing::UnitTest::GetInstance()->random_seed() *
                                             GTEST_FLAG_GET(shuffle))};
};

INSTANTIATE_TEST_SUITE_P(By, BFloat16Calls,
                         testing::Values(std::tuple(BFloat16Route::kWidened, 2),
                                         std::tuple(BFloat16Route::kOneDnn, 1),
                                         std::tuple(BFloat16Route::kOneDnn, 3)),
                         [](const auto& info) {
                           const bool widened = std::get<0>(info.param) == BFloat16Route::kWidened;
                           return absl::StrCat(widened ? "Widened" : "OneDnn",
                                               std::get<1>(info.param));
                         });

TEST_P(BFloat16Calls, MultiplyAsLayersDo) {
  for (MatMulShape shape :
       {Product({}, 70, 50, 90, {90, 1}, {1, 90}), Product({}, 70, 90, 51, {51, 1}, {90, 1}),
        Product({}, 50, 90, 71, {1, 50}, {90, 1}), Product({}, 260, 256, 2, {2, 1}, {1, 2})}) {
    Check(shape);
    shape.bias = true;
    Check(shape);
    shape.relu = true;
    Check(shape);
  }
}

TEST_P(BFloat16Calls, MultiplyAsAttentionDoes) {
  Check(Product({2, 3}, 33, 33, 16, {4752, 16, 144, 1}, {4752, 16, 1, 144}));
  Check(Product({2, 3}, 33, 33, 16, {1584, 16, 48, 1}, {1584, 16, 1, 48}));
  Check(Product({2, 3}, 33, 16, 33, {3267, 1089, 1, 33}, {1584, 16, 48, 1}));
  Check(Product({2, 2, 3}, 9, 9, 16, {864, 48, 16, 96, 1}, {288, 16, 0, 1, 32}));
}

TEST_P(BFloat16Calls, MultiplyInAnyLayout) {
  for (int trial = 0; trial < 100; ++trial) {
    MatMulShape shape{.dtype = kHalf, .batch = Dims(Pick({0, 1, 2, 2, 3}))};
    for (int64_t& extent : shape.batch) extent = Pick({1, 2, 3});
    for (int64_t* extent : {&shape.m, &shape.n, &shape.k}) *extent = Pick({1, 2, 3, 16, 35});
    shape.a_strides = RandomStrides(Matrices(shape.batch, shape.m, shape.k));
    shape.b_strides = RandomStrides(Matrices(shape.batch, shape.k, shape.n));
    shape.bias = shape.batch.empty() && trial % 2 == 0;
    Check(shape);
  }
}

// oneDNN takes a deep product in blocks, and may divide it among threads.
TEST_P(BFloat16Calls, RoundDeepProductsOnce) {
  Check(Product({}, 16, 16, 9001, {1, 16}, {16, 1}));
  Check(Product({}, 1, 3, 20'000, {20'000, 1}, {1, 20'000}));
  for (const int64_t k : {4099, 70'001}) {
    MatMulShape shape = Product({}, 3, 5, k, {k, 1}, {1, k});
    shape.bias = shape.relu = true;
    Check(shape);
  }
}

TEST_P(BFloat16Calls, KeepNansThroughARelu) {
  MatMulShape shape = Product({}, 4, 2, 2, {2, 1}, {2, 1});
  shape.bias = shape.relu = true;
  ExpectResult(shape, {{NAN, 1, -1, 1, INFINITY, 0, INFINITY, -INFINITY}, {1, -3, 2, -4}, {0, 0}},
               {NAN, NAN, 1, 0, INFINITY, 0, NAN, NAN});
}

TEST_P(BFloat16Calls, ConvolveAndFindBothGradients) {
  Check(Convolution({2, 6, 5, 20}, {24, 20, 3, 3}, 1, 1));
  Check(Convolution({1, 7, 7, 33}, {17, 33, 3, 3}, 2, 1));
  Check(Convolution({2, 12, 11, 3}, {16, 3, 7, 7}, 2, 3));
  Check(Convolution({2, 8, 8, 3}, {32, 3, 4, 4}, 4));
  Check(Convolution({3, 8, 8, 1}, {5, 1, 3, 3}, 1, 1));
  Check(Convolution({2, 3, 3, 600}, {16, 600, 1, 1}));
  Check(Convolution({2, 7, 8, 32}, {48, 32, 1, 1}, 2));
  Check(Convolution({2, 4, 4, 8}, {16, 8, 4, 4}));
  Check(Convolution({2, 9, 9, 40}, {40, 1, 3, 3}, 1, 1));
  Check(Convolution({2, 9, 9, 32}, {32, 1, 7, 7}, 2, 3));
  Check(Convolution({2, 6, 6, 4}, {8, 1, 3, 3}, 1, 1));
  Check(Convolution({2, 6, 6, 12}, {18, 4, 3, 3}, 1, 1));
  Check(Convolution({1, 11, 11, 8}, {8, 8, 3, 3}, 2, 2, 2));
  Check(Convolution({1, 1, 1, 32}, {32, 32, 3, 3}, 1, 1));
  Check(Convolution({2, 1, 1, 16}, {16, 16, 3, 3}, 2, 1));
  Check(Convolution({2, 1, 2, 4}, {5, 4, 3, 2}, 3, 1));
  Check(Convolution({2, 1, 3, 3, 17}, {2, 17, 2, 2, 2}, 1, 1));
  Check(Convolution({1, 4, 4, 4}, {4, 4, 2, 2}, 1, 3));
  Check(Convolution({3, 21, 40}, {16, 40, 3}, 2, 1));
  Check(Convolution({1, 5, 6, 4, 3}, {8, 3, 3, 3, 3}, 1, 1));
}

TEST_P(BFloat16Calls, ConvolveInAnyShape) {
  for (int trial = 0; trial < 20; ++trial) {
    const int64_t axes = Pick({1, 2, 2, 3});
    const int64_t groups = Pick({1, 1, 1, 2, 16});
    const int64_t stride = Pick({1, 1, 2, 3});
    const int64_t padding = Pick({0, 1, 2});
    const int64_t dilation = Pick({1, 1, 1, 2});
    Dims input = {Pick({1, 2, 3})};
    Dims filter = groups > 2 ? Dims{groups * Pick({1, 1, 2}), Pick({1, 1, 4})}
                             : Dims{groups * Pick({1, 2, 5, 18}), Pick({1, 3, 4, 17})};
    for (int64_t axis = 0; axis < axes; ++axis) {
      filter.push_back(axes == 3 ? Pick({1, 2, axis == 0 ? 3 : 1}) : Pick({1, 2, 3, 3, 5}));
      const int64_t least = std::max<int64_t>(1, (filter.back() - 1) * dilation + 1 - 2 * padding);
      input.push_back(least +
                      Pick({0, 1, axes == 3 && axis > 0 ? 0 : 2, axes == 3 && axis > 0 ? 1 : 5}));
    }
    input.push_back(groups * filter[1]);
    Check(Convolution(input, filter, stride, padding, dilation));
  }
}

TEST_P(BFloat16Calls, RoundLongFilterGradientsOnce) {
  Check(Convolution({3, 150, 150, 2}, {2, 2, 1, 1}), {Kind::FilterGradient});
  Check(Convolution({1, 260, 260, 1}, {2, 1, 3, 1}, 1, 1), {Kind::FilterGradient});
}

// Whether a layer's product, long product and convolution avoid the float32 routines.
void ExpectOneDnn(Device& device, bool expected) {
  const auto check = [&](auto shape) {
    const auto half = device.Prepare(shape);
    shape.dtype = plan::DType::F32;
    const auto full = device.Prepare(shape);
    ASSERT_TRUE(half.ok() && full.ok());
    EXPECT_EQ((*half)->algorithm() != (*full)->algorithm(), expected) << (*half)->algorithm();
  };
  check(Product({}, 512, 768, 256, {256, 1}, {1, 256}));
  check(Product({}, 768, 256, 512, {1, 768}, {256, 1}));
  check(Product({}, 64, 256, 128'256, {128'256, 1}, {256, 1}));
  check(Product({2, 3}, 33, 33, 16, {4752, 16, 144, 1}, {4752, 16, 1, 144}));
  ConvolutionShape shape = Convolution({32, 56, 56, 64}, {64, 64, 3, 3}, 1, 1);
  for (const Kind kind : {Kind::Forward, Kind::InputGradient, Kind::FilterGradient}) {
    shape.kind = kind;
    check(shape);
  }
}

TEST(BFloat16Routes, FollowTheProcessorUnlessChosen) {
  ExpectOneDnn(**OpenCpuDevice(2), OneDnnMayUse(dnnl_cpu_isa_avx512_core_bf16));
  ExpectOneDnn(**OpenCpuDevice(2, BFloat16Route::kWidened), false);
  // With AVX2 alone, oneDNN has kernels only if the processor can convert bfloat16.
  if (!OneDnnMayUse(dnnl_cpu_isa_avx2_vnni_2))
    ExpectOneDnn(**OpenCpuDevice(2, BFloat16Route::kOneDnn),
                 OneDnnMayUse(dnnl_cpu_isa_avx512_core));
}

}  // namespace
}  // namespace lockstep::runtime
