// Every instruction set's routines against the definitions, on seeded shapes. Sets that this
// processor lacks are compiled here for any processor, with the same widths.

#include <array>
#include <cmath>
#include <random>
#include "absl/functional/function_ref.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "runtime/backends/cpu/dense/calls.h"
#include "runtime/backends/cpu/dense/vector_routines.h"

namespace lockstep::runtime::dense {
namespace {

using Values = std::vector<float>;

template <int kLanesOfSet, int kVectorsOfSet>
struct Widths {
  static constexpr int kLanes = kLanesOfSet;
  static constexpr int kVectors = kVectorsOfSet;
};

constexpr Routines kWidest = RoutinesFor<Widths<16, 4>>("widest");

class Dense : public testing::TestWithParam<const Routines*> {
 protected:
  int64_t Upto(int64_t most) { return 1 + static_cast<int64_t>(random_() % most); }
  Team SomeTeam() { return {*GetParam(), static_cast<int>(Upto(4))}; }
  // A large team divides a call along more axes than a small one.
  std::array<Team, 2> SmallAndLargeTeam() {
    return {SomeTeam(), {*GetParam(), static_cast<int>(4 + Upto(60))}};
  }

  // Small whole numbers, so that every order of summation gives the same result.
  Values Random(int64_t count) {
    Values values(count);
    for (float& value : values) value = static_cast<float>(Upto(7) - 4);
    return values;
  }

  // The workspace starts as NaNs, and what follows it must stay so.
  static void Run(LibraryCall& call, const std::vector<Values*>& tensors) {
    constexpr int64_t kGuard = 64;
    Values workspace(call.workspace_bytes() / 4 + kGuard, NAN);
    std::vector<std::byte*> addresses;
    addresses.reserve(tensors.size());
    for (Values* tensor : tensors)
      addresses.push_back(reinterpret_cast<std::byte*>(tensor->data()));
    ASSERT_TRUE(call.Run(addresses, reinterpret_cast<std::byte*>(workspace.data())).ok());
    EXPECT_THAT(std::span(workspace).last(kGuard), testing::Each(testing::IsNan()));
  }

  // With either operand transposed or not. `change` may alter them first.
  bool MultipliesRight(
      MatMulShape s, absl::FunctionRef<void(Values&, Values&)> change = [](Values&, Values&) {}) {
    const auto strides = [&](int64_t rows, int64_t columns) {
      return Upto(2) == 1 ? Dims{rows * (columns + 3), columns + 3, 1}
                          : Dims{rows * columns, 1, rows};
    };
    s.a_strides = strides(s.m, s.k);
    s.b_strides = strides(s.k, s.n);
    Values a = Random(s.batch[0] * s.a_strides[0]);
    Values b = Random(s.batch[0] * s.b_strides[0]);
    change(a, b);
    Values bias = Random(s.n);
    Values wanted(s.batch[0] * s.m * s.n);
    for (int64_t at = 0; at < std::ssize(wanted); ++at) {
      const int64_t item = at / s.n / s.m;
      float sum = s.bias ? bias[at % s.n] : 0;
      for (int64_t i = 0; i < s.k; ++i) {
        sum += a[item * s.a_strides[0] + at / s.n % s.m * s.a_strides[1] + i * s.a_strides[2]] *
               b[item * s.b_strides[0] + i * s.b_strides[1] + at % s.n * s.b_strides[2]];
      }
      wanted[at] = s.relu ? std::max(sum, 0.0F) : sum;
    }
    return std::ranges::all_of(SmallAndLargeTeam(), [&](const Team& team) {
      Values out(wanted.size(), NAN);
      Run(*PrepareMatMul(team, s), {&a, &b, &bias, &out});
      return std::ranges::equal(
          out, wanted, [](float x, float y) { return x == y || (std::isnan(x) && std::isnan(y)); });
    });
  }

  static double RelativeError(const Values& got, const Values& wanted) {
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < got.size(); ++i) {
      error += std::pow(got[i] - wanted[i], 2);
      size += std::pow(wanted[i], 2);
    }
    return error == 0 ? 0 : std::sqrt(error / size);
  }

  // The result must be exact, and so must the gradients unless they are allowed `rounding`.
  void CheckConvolution(
      ConvolutionShape s, decltype(PrepareWinograd) prepare,
      std::span<const plan::ConvolutionKind> kinds = plan::EnumValuesConvolutionKind(),
      double rounding = 0) {
    s.output = {s.input[0], 0, 0, s.filter[0]};
    for (size_t i = 0; i < 2; ++i)
      s.output[i + 1] =
          (s.input[i + 1] + 2 * s.padding[i] - (s.filter[i + 2] - 1) * s.dilations[i] - 1) /
              s.strides[i] +
          1;
    std::array given = {Random(ElementsOf(s.input)), Random(ElementsOf(s.filter)),
                        Random(ElementsOf(s.output))};
    std::array wanted = {Values(given[0].size()), Values(given[1].size()), Values(given[2].size())};
    const int64_t taps = s.filter[2] * s.filter[3];
    for (int64_t o = 0; o < std::ssize(given[2]); ++o) {
      const auto [pixel, channel] = std::div(o, s.output[3]);
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t y = pixel / s.output[2] % s.output[1] * s.strides[0] +
                          tap / s.filter[3] * s.dilations[0] - s.padding[0];
        const int64_t x =
            pixel % s.output[2] * s.strides[1] + tap % s.filter[3] * s.dilations[1] - s.padding[1];
        for (int64_t c = 0; c < s.filter[1] && y >= 0 && y < s.input[1] && x >= 0 && x < s.input[2];
             ++c) {
          const int64_t i =
              ((pixel / s.output[2] / s.output[1] * s.input[1] + y) * s.input[2] + x) * s.input[3] +
              channel / (s.output[3] / s.groups) * s.filter[1] + c;
          const int64_t f = (channel * s.filter[1] + c) * taps + tap;
          wanted[0][i] += given[1][f] * given[2][o];
          wanted[1][f] += given[0][i] * given[2][o];
          wanted[2][o] += given[0][i] * given[1][f];
        }
      }
    }
    for (const plan::ConvolutionKind kind : kinds) {
      s.kind = kind;
      std::array<size_t, 3> order = {0, 1, 2};
      ToCallOrder(kind, std::span<size_t>(order));
      for (const Team& team : SmallAndLargeTeam()) {
        Values result(given[order[2]].size(), NAN);
        const std::shared_ptr<LibraryCall> call = prepare(team, s);
        ASSERT_NE(call, nullptr);
        Run(*call, {&given[order[0]], &given[order[1]], &result});
        EXPECT_LE(RelativeError(result, wanted[order[2]]),
                  kind == plan::ConvolutionKind::Forward ? 0 : rounding)
            << plan::EnumNameConvolutionKind(kind) << testing::PrintToString(s.input)
            << testing::PrintToString(s.filter) << " on " << team.threads;
      }
    }
  }

 private:
  std::mt19937 random_{1};
};

INSTANTIATE_TEST_SUITE_P(With, Dense, testing::Values(&kPortable, &HostRoutines(), &kWidest));

TEST_P(Dense, Multiplies) {
  for (int round = 0; round < 250; ++round) {
    const auto extent = [&](int axis) {
      return Upto(round % 5 == axis ? 1200 : round % 2 == 0 ? 70 : 9);
    };
    MatMulShape s{
        .batch = {Upto(3)}, .m = extent(0), .n = extent(1), .k = extent(2), .bias = Upto(2) == 1};
    if (round % 10 == 2) s.n = kLine * Upto(5);  // which a long, thin product reads unpacked
    s.relu = s.bias && Upto(2) == 1;
    ASSERT_TRUE(MultipliesRight(s)) << "round " << round;
  }
}

TEST_P(Dense, MultipliesByPackedStripsWhileItFetchesWhatIsExpected) {
  for (int round = 0; round < 32; ++round) {
    MatMulShape s{.m = Upto(40), .n = Upto(200), .k = Upto(600)};
    s.a_strides = {s.k, 1};
    Values a = Random(s.m * s.k);
    Values strips = Random((s.n + kPackedStrip - 1) / kPackedStrip * kPackedStrip * s.k);
    Values wanted(s.m * s.n);
    for (int64_t at = 0; at < std::ssize(wanted); ++at) {
      const int64_t j = at % s.n;
      for (int64_t i = 0; i < s.k; ++i) {
        wanted[at] += a[at / s.n * s.k + i] *
                      strips[(j / kPackedStrip * s.k + i) * kPackedStrip + j % kPackedStrip];
      }
    }
    for (Team team : SmallAndLargeTeam()) {
      std::vector<std::span<const std::byte>> expected = {std::as_bytes(std::span(wanted)), {}};
      team.expected = &expected;
      Values out(wanted.size(), NAN);
      Run(*PreparePackedMatMul(team, s), {&a, &strips, &out});
      ASSERT_EQ(out, wanted) << "round " << round;
      EXPECT_TRUE(expected.empty());
    }
  }
}

TEST_P(Dense, MultipliesFewRowsByALargeMatrix) {
  for (int round = 0; round < 32; ++round) {
    const MatMulShape s{.batch = {1},
                        .m = 64 + 1 - Upto(3),
                        .n = 400 + Upto(200),
                        .k = 400 + Upto(200),
                        .bias = round % 3 > 0,
                        .relu = round % 3 > 1};
    ASSERT_TRUE(MultipliesRight(s)) << "round " << round;
  }
}

TEST_P(Dense, MultipliesWithManyZeros) {
  for (int round = 0; round < 32; ++round) {
    const auto extent = [&](int axis) { return 100 + Upto(round % 3 == axis ? 600 : 70); };
    MatMulShape s{
        .batch = {1}, .m = extent(0), .n = extent(1), .k = extent(2), .bias = Upto(3) == 1};
    s.relu = s.bias && Upto(2) == 1;
    ASSERT_TRUE(MultipliesRight(s,
                                [&](Values& a, Values& b) {
                                  for (float& x : round % 2 == 0 ? a : b) x = x > round % 3 ? x : 0;
                                  // Zero times either of these is a NaN.
                                  for (Values* operand : {&a, &b}) {
                                    if (round % 4 >= 2)
                                      (*operand)[Upto(std::ssize(*operand)) - 1] =
                                          Upto(2) == 1 ? INFINITY : NAN;
                                  }
                                }))
        << "round " << round;
  }
}

// In runs, as padding leaves them, or scattered, as ignored labels do.
TEST_P(Dense, MultipliesWithEmptyRows) {
  for (int round = 0; round < 96; ++round) {
    const auto extent = [&](int axis) { return 100 + Upto(round % 3 == axis ? 500 : 40); };
    MatMulShape s{
        .batch = {1}, .m = extent(0), .n = extent(1), .k = extent(2), .bias = Upto(2) == 1};
    s.relu = s.bias && Upto(2) == 1;
    const auto change = [&](Values& a, Values& b) {
      Values& sparse = Upto(3) == 1 ? b : a;
      const int64_t longest = std::ssize(sparse) / (round % 2 == 0 ? 2 : 30);
      for (int64_t gap = Upto(round % 2 == 0 ? 5 : 90); gap > 0; --gap) {
        const int64_t begin = gap == 2 ? 0 : Upto(std::ssize(sparse)) - 1;
        std::fill_n(sparse.begin() + begin, std::min(Upto(longest), std::ssize(sparse) - begin),
                    0.0F);
      }
      if (round % 19 == 0) std::ranges::fill(sparse, -0.0F);
      for (Values* operand : {&a, &b}) {
        if (Upto(3) == 1) std::ranges::replace_if(*operand, [](float x) { return x < 2; }, 0);
        if (Upto(5) == 1) (*operand)[Upto(std::ssize(*operand)) - 1] = INFINITY;
      }
    };
    ASSERT_TRUE(MultipliesRight(s, change)) << "round " << round;
  }
}

// Some differ from the one before only in their last value, and some runs are empty.
TEST_P(Dense, MultipliesWithRepeatedRows) {
  for (int round = 0; round < 16; ++round) {
    const int64_t m = 100 + Upto(300);
    const int64_t n = 100 + Upto(40);
    const int64_t k = 100 + Upto(round % 2 == 0 ? 40 : 400);
    Values a(m * k);
    for (int64_t i = 0; i < m; ++i) {
      const int64_t kind = i == 0 ? 1 : Upto(8);
      for (int64_t j = 0; j < k; ++j)
        a[i * k + j] = kind == 1 ? Upto(9) - 4 : kind == 2 ? 0 : a[(i - 1) * k + j];
      if (kind == 3) a[i * k + k - 1] += 1;
    }
    Values b = Random(k * n);
    Values out(m * n);
    Run(*PrepareMatMul(SomeTeam(),
                       {.m = m, .n = n, .k = k, .a_strides = {k, 1}, .b_strides = {n, 1}}),
        {&a, &b, &out});
    Values expected(m * n);
    for (int64_t i = 0; i < m * k; ++i) {
      for (int64_t j = 0; j < n; ++j) expected[i / k * n + j] += a[i] * b[i % k * n + j];
    }
    ASSERT_TRUE(out == expected) << "round " << round;
  }
}

TEST_P(Dense, ReluKeepsANan) {
  Values a = {NAN};
  Values b = {1};
  Values out = {0};
  Run(*PrepareMatMul(SomeTeam(), {.m = 1,
                                  .n = 1,
                                  .k = 1,
                                  .a_strides = {1, 1},
                                  .b_strides = {1, 1},
                                  .bias = true,
                                  .relu = true}),
      {&a, &b, &b, &out});
  EXPECT_TRUE(std::isnan(out[0]));
}

TEST_P(Dense, Winograd) {
  // Tall tiles divide by other numbers than 2. A direct sum of such lengths rounds about as much.
  constexpr double kTallRounding = 1e-6;
  for (const auto& [input, out, padding] :
       std::vector<std::tuple<Dims, int64_t, Dims>>{{{3, 7, 6, 32}, 48, {1, 1}},
                                                    {{2, 27, 21, 48}, 32, {0, 2}},
                                                    {{4, 4, 3, 272}, 112, {1, 1}},
                                                    {{3, 19, 21, 32}, 176, {1, 1}},
                                                    {{5, 30, 29, 32}, 32, {1, 1}},
                                                    {{1, 9, 9, 80}, 144, {3, 0}}}) {
    CheckConvolution({.input = input,
                      .filter = {out, input[3], 3, 3},
                      .strides = {1, 1},
                      .padding = padding,
                      .dilations = {1, 1}},
                     PrepareWinograd, plan::EnumValuesConvolutionKind(), kTallRounding);
  }
}

// With so many tiles, even a crew of several threads takes its share in several chunks.
TEST_P(Dense, WinogradSumsSharesInSeveralChunks) {
  CheckConvolution({.input = {1, 2, 1030, 32},
                    .filter = {272, 32, 3, 3},
                    .strides = {1, 1},
                    .padding = {1, 1},
                    .dilations = {1, 1}},
                   PrepareWinograd, std::array{plan::ConvolutionKind::FilterGradient});
}

TEST_P(Dense, Depthwise) {
  for (int round = 0; round < 60; ++round) {
    const int64_t channels = 1 + Upto(90);
    CheckConvolution({.input = {Upto(3), 8 + Upto(9), 19 + Upto(25), channels},
                      .filter = {channels, 1, Upto(5), Upto(10)},
                      .strides = {Upto(3), round % 2 == 0 ? 1 : Upto(3)},
                      .padding = {Upto(4) - 1, Upto(6) - 1},
                      .dilations = {Upto(2), round % 2 == 0 ? 1 : Upto(2)},
                      .groups = channels},
                     PrepareDepthwise);
  }
}

TEST_P(Dense, GroupsNarrowerThanAVector) {
  for (int64_t members = 2; members < GetParam()->lanes; members *= 2) {
    for (int round = 0; round < 30; ++round) {
      const int64_t groups = 1 + Upto(20);
      CheckConvolution(
          {.input = {Upto(3), 8 + Upto(9), 19 + Upto(25), groups * members},
           .filter = {groups * members, members, Upto(4), round % 3 == 0 ? 3 : Upto(9)},
           .strides = {Upto(3), round % 2 == 0 ? 1 : Upto(3)},
           .padding = {Upto(4) - 1, Upto(6) - 1},
           .dilations = {Upto(2), round % 2 == 0 ? 1 : Upto(2)},
           .groups = groups},
          PrepareDepthwise);
    }
  }
}

TEST_P(Dense, DepthwiseIgnoresAColumnThatNoOutputReads) {
  Values input = {1, 1, 2, 2, 3, 3, 4, 4, 5, 5, NAN, NAN};
  Values gradient = {1, 2, 1, 2};
  Values filter(6);
  Run(*PrepareDepthwise(SomeTeam(), {.kind = plan::ConvolutionKind::FilterGradient,
                                     .input = {1, 1, 6, 2},
                                     .filter = {2, 1, 1, 3},
                                     .output = {1, 1, 2, 2},
                                     .strides = {1, 2},
                                     .padding = {0, 0},
                                     .dilations = {1, 1},
                                     .groups = 2}),
      {&input, &gradient, &filter});
  EXPECT_EQ(filter, (Values{4, 6, 8, 8, 12, 16}));
}

TEST_P(Dense, DepthwiseWithAWindowWiderThanTheImage) {
  CheckConvolution({.input = {2, 9, 14, 20},
                    .filter = {20, 1, 31, 31},
                    .strides = {1, 1},
                    .padding = {15, 15},
                    .dilations = {1, 1},
                    .groups = 20},
                   PrepareDepthwise);
}

TEST_P(Dense, Unfolded) {
  for (int round = 0; round < 40; ++round) {
    const int64_t channels = Upto(round % 2 == 0 ? 4 : round % 4 == 1 ? 20 : 70);
    const int64_t groups = round % 4 == 1 || round % 8 == 2 ? 1 + Upto(2) : 1;
    CheckConvolution(
        {.input = {Upto(3), 8 + Upto(round % 4 == 0 ? 40 : 9), 8 + Upto(20), groups * channels},
         .filter = {groups * (31 + Upto(round % 3 == 0 ? 120 : 9)), channels, Upto(5), Upto(5)},
         .strides = {round % 5 == 0 ? 1 : 1 + Upto(2), Upto(3)},
         .padding = {Upto(4) - 1, Upto(7) - 1},
         .dilations = {Upto(2), Upto(2)},
         .groups = groups},
        PrepareUnfolded, std::array{plan::ConvolutionKind::FilterGradient});
  }
}

TEST_P(Dense, Pointwise) {
  CheckConvolution({.input = {2, 5, 7, 19},
                    .filter = {35, 19, 1, 1},
                    .strides = {1, 1},
                    .padding = {0, 0},
                    .dilations = {1, 1}},
                   PreparePointwise);
}

// tests/conformance holds the host's against the definition.
TEST_P(Dense, AttentionAgreesWithTheHosts) {
  for (int round = 0; round < 12; ++round) {
    AttentionShape s{.dtype = plan::DType::F32,
                     .batch = 1,
                     .heads = 2,
                     .queries = Upto(230),
                     .keys = Upto(300),
                     .width = 8 * Upto(10),
                     .scale = 0.02F,
                     .causal = round % 2 == 0,
                     .bias_batch = 1,
                     .bias_heads = 1,
                     .group = Upto(2)};
    s.query_strides = s.key_strides = s.value_strides = {0, 2 * s.width, s.width, 1};
    const int64_t queries = 2 * s.queries * s.width;
    const int64_t keys = 2 * s.keys * s.width;
    std::array<std::vector<Values>, 2> runs;
    for (const int64_t count : {queries, keys, keys, s.queries * s.keys, queries, 2 * s.queries,
                                queries, queries, keys, keys})
      runs[0].push_back(Random(count));
    std::ranges::replace(runs[0][3], 3, -INFINITY);
    // As padding does, which leaves the last queries no gradient.
    if (round % 3 == 0) std::fill_n(runs[0][6].rbegin(), s.queries / 3 * 2 * s.width, 0.0F);
    runs[1] = runs[0];
    for (std::vector<Values>& tensors : runs) {
      const Team team =
          &tensors == runs.data() ? SmallAndLargeTeam()[round % 4 / 2] : Team{HostRoutines(), 1};
      std::vector<Values*> pointers;
      for (Values& tensor : tensors) {
        pointers.push_back(&tensor);
        s.gradient = pointers.size() == tensors.size();
        if (s.gradient || pointers.size() == 6) Run(*PrepareAttention(team, s), pointers);
      }
    }
    for (size_t i = 4; i < runs[0].size(); ++i)
      ASSERT_THAT(runs[0][i], testing::Pointwise(testing::FloatNear(1e-4F), runs[1][i])) << round;
  }
}

}  // namespace

}  // namespace lockstep::runtime::dense
