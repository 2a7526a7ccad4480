#include "runtime/cpu/cpu_device.h"

#include <functional>
#include <numeric>
#include <random>

#include <array>
#include "runtime/device/call_cache.h"
#include "runtime/memory/bin_allocator.h"
#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {

using Kind = plan::ConvolutionKind;
using Values = std::vector<float>;

int64_t Product(const Dims& dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>());
}

// Small whole numbers, so that every order of summation gives the same result.
Values RandomValues(int64_t count) {
  std::mt19937 random(count);
  Values values(count);
  for (float& value : values) value = static_cast<float>(random() % 7) - 3;
  return values;
}

Dims Unravel(int64_t flat, const Dims& shape) {
  Dims index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; flat /= shape[axis])
    index[axis] = flat % shape[axis];
  return index;
}

// Also checks that oneDNN chose an optimised kernel.
template <typename Shape>
void ExpectResult(const Shape& shape, Values first, Values second, const Values& expected) {
  for (const int threads : {1, 3}) {
    const auto device = OpenCpuDevice(threads);
    const auto call = (*device)->Prepare(shape);
    ASSERT_OK(call);
    EXPECT_THAT(std::string((*call)->algorithm()), testing::Not(testing::HasSubstr("ref")));
    BinAllocator allocator((*device)->regions());
    Values result(expected.size(), -999);
    const std::array tensors = {reinterpret_cast<std::byte*>(first.data()),
                                reinterpret_cast<std::byte*>(second.data()),
                                reinterpret_cast<std::byte*>(result.data())};
    ASSERT_OK((*call)->Run(tensors, allocator.Allocate((*call)->workspace_bytes())->data));
    EXPECT_TRUE(result == expected) << (*call)->algorithm() << " on " << threads << " threads";
  }
}

void CheckMatMul(const char* name, const Dims& batch, int64_t m, int64_t n, int64_t k,
                 const Dims& a_strides, const Dims& b_strides) {
  SCOPED_TRACE(name);
  const Values a = RandomValues(40'000);
  const Values b = RandomValues(40'001);
  const size_t row = batch.size();
  Values out(Product(batch) * m * n);
  for (int64_t at = 0; at < std::ssize(out); ++at) {
    const Dims item = Unravel(at / (m * n), batch);
    const auto start = [&](const Dims& strides) {
      return std::inner_product(item.begin(), item.end(), strides.begin(), int64_t{0});
    };
    for (int64_t i = 0; i < k; ++i) {
      out[at] += a.at(start(a_strides) + at / n % m * a_strides[row] + i * a_strides[row + 1]) *
                 b.at(start(b_strides) + i * b_strides[row] + at % n * b_strides[row + 1]);
    }
  }
  ExpectResult(MatMulShape{plan::DType::F32, batch, m, n, k, a_strides, b_strides}, a, b, out);
}

TEST(CpuDevice, MultipliesMatricesWithAnyStrides) {
  CheckMatMul("plain", {}, 70, 50, 90, {90, 1}, {50, 1});
  CheckMatMul("a transposed", {}, 70, 50, 90, {1, 70}, {50, 1});
  CheckMatMul("b transposed", {}, 70, 50, 90, {90, 1}, {1, 90});
  CheckMatMul("both transposed and padded", {}, 70, 50, 90, {1, 77}, {1, 101});
  CheckMatMul("padded", {}, 70, 50, 90, {101, 1}, {64, 1});
  CheckMatMul("one row", {}, 1, 50, 90, {0, 1}, {1, 90});
  CheckMatMul("one strided row", {}, 1, 50, 90, {1, 3}, {50, 1});
  CheckMatMul("one strided column", {}, 70, 1, 90, {1, 70}, {3, 1});
  CheckMatMul("outer product", {}, 70, 50, 1, {1, 1}, {1, 1});
  CheckMatMul("strided outer product", {}, 70, 50, 1, {5, 1}, {1, 4});
  CheckMatMul("scalars", {}, 1, 1, 1, {0, 0}, {7, 7});
  CheckMatMul("attention scores", {3, 4}, 33, 33, 16, {6336, 16, 192, 1}, {6336, 16, 1, 192});
  CheckMatMul("attention gradient", {3, 4}, 33, 16, 33, {4356, 1089, 1, 33}, {6336, 16, 192, 1});
  CheckMatMul("shared b", {2, 5}, 7, 50, 90, {3150, 630, 90, 1}, {0, 0, 1, 90});
  CheckMatMul("shared b, single rows", {9}, 1, 50, 90, {200, 1, 1}, {0, 50, 1});
  CheckMatMul("shared b, gaps", {4}, 7, 50, 90, {700, 90, 1}, {0, 50, 1});
  CheckMatMul("shared a", {2, 1}, 70, 50, 90, {0, 5, 90, 1}, {4500, 3, 50, 1});
}

struct ConvolutionCase {
  const char* name;
  Dims input;
  Dims filter;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t shortfall = 0;  // of the output's extents, as after a transposed convolution
};

void CheckConvolution(const ConvolutionCase& c) {
  SCOPED_TRACE(c.name);
  const size_t axes = c.input.size() - 2;
  ConvolutionShape shape{.input = c.input,
                         .filter = c.filter,
                         .output = c.input,
                         .strides = Dims(axes, c.stride),
                         .padding = Dims(axes, c.padding),
                         .dilations = Dims(axes, c.dilation),
                         .groups = c.input.back() / c.filter[1]};
  shape.output.back() = c.filter[0];
  for (size_t axis = 1; axis <= axes; ++axis) {
    const int64_t reach = (c.filter[axis + 1] - 1) * c.dilation + 1;
    shape.output[axis] = (c.input[axis] + 2 * c.padding - reach) / c.stride + 1 - c.shortfall;
  }
  const Values input = RandomValues(Product(shape.input));
  const Values filter = RandomValues(Product(shape.filter));
  const Values output = RandomValues(Product(shape.output));
  Values forward(output.size());
  Values input_gradient(input.size());
  Values filter_gradient(filter.size());
  const Dims taps(c.filter.begin() + 1, c.filter.end());
  const int64_t tap_count = Product(taps);
  for (int64_t o = 0; o < std::ssize(output); ++o) {
    const Dims at = Unravel(o, shape.output);
    for (int64_t t = 0; t < tap_count; ++t) {
      const Dims tap = Unravel(t, taps);
      int64_t i = at[0];
      bool inside = true;
      for (size_t axis = 1; axis <= axes; ++axis) {
        const int64_t position = at[axis] * c.stride + tap[axis] * c.dilation - c.padding;
        inside = inside && position >= 0 && position < c.input[axis];
        i = i * c.input[axis] + position;
      }
      if (!inside) continue;
      i = i * c.input.back() + at.back() / (c.filter[0] / shape.groups) * c.filter[1] + tap[0];
      const int64_t f = at.back() * tap_count + t;
      forward[o] += input[i] * filter[f];
      input_gradient[i] += filter[f] * output[o];
      filter_gradient[f] += input[i] * output[o];
    }
  }
  ExpectResult(shape, input, filter, forward);
  shape.kind = Kind::InputGradient;
  ExpectResult(shape, filter, output, input_gradient);
  shape.kind = Kind::FilterGradient;
  ExpectResult(shape, input, output, filter_gradient);
}

TEST(CpuDevice, ConvolvesAndFindsBothGradients) {
  for (const ConvolutionCase& c : std::vector<ConvolutionCase>{
           {"plain", {2, 9, 8, 20}, {24, 20, 3, 3}, 1, 1},
           {"stem", {2, 20, 19, 3}, {16, 3, 7, 7}, 2, 3},
           {"one channel", {3, 8, 8, 1}, {5, 1, 3, 3}, 1, 1},
           {"patches", {2, 16, 16, 3}, {32, 3, 4, 4}, 4},
           {"pointwise", {2, 5, 5, 32}, {16, 32, 1, 1}},
           {"pointwise with stride", {2, 7, 8, 32}, {48, 32, 1, 1}, 2},
           {"depthwise", {2, 9, 9, 40}, {40, 1, 3, 3}, 1, 1},
           {"depthwise with stride", {2, 9, 9, 32}, {32, 1, 5, 5}, 2, 2},
           {"depthwise with a multiplier", {2, 6, 6, 4}, {8, 1, 3, 3}, 1, 1},
           {"grouped", {2, 6, 6, 12}, {18, 4, 3, 3}, 1, 1},
           {"dilated", {1, 11, 11, 16}, {16, 16, 3, 3}, 1, 2, 2},
           {"dilated with stride", {1, 11, 11, 8}, {8, 8, 3, 3}, 2, 2, 2},
           {"one pixel", {1, 1, 1, 32}, {32, 32, 3, 3}, 1, 1},
           {"padding wider than the window", {1, 4, 4, 4}, {4, 4, 2, 2}, 1, 3},
           {"output padding", {1, 9, 9, 4}, {4, 4, 3, 3}, 1, 2, 2, 1},
           {"1-D", {3, 21, 40}, {16, 40, 3}, 2, 1},
           {"3-D", {1, 5, 6, 4, 3}, {8, 3, 3, 3, 3}, 1, 1},
       }) {
    CheckConvolution(c);
  }
}

TEST(CpuDevice, RefusesOtherElementTypes) {
  const auto device = OpenCpuDevice(1);
  EXPECT_ERROR((*device)->Prepare(MatMulShape{plan::DType::F64, {}, 1, 1, 1, {1, 1}, {1, 1}}),
               "cannot be float64");
}

TEST(CallCache, KeepsWhatIsUsedAndDropsTheRest) {
  CallCache<int> cache(/*generation_size=*/4);
  std::vector<int> prepared;
  const auto get = [&](int shape) {
    ASSERT_OK(cache.Get(shape, [&](int key) -> absl::StatusOr<std::shared_ptr<LibraryCall>> {
      prepared.push_back(key);
      return nullptr;
    }));
  };
  for (int shape = 1; shape < 20; ++shape) {
    get(0);
    get(shape);
  }
  get(1);
  EXPECT_EQ(std::ranges::count(prepared, 0), 1);
  EXPECT_EQ(std::ranges::count(prepared, 1), 2);
}

}  // namespace
}  // namespace lockstep::runtime
