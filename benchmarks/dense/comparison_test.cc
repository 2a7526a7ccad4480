// The benchmark's own logic, at small shapes and with oneDNN, which the build has anyway.

#include "benchmarks/dense/operations.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::benchmarks {
namespace {

namespace dense = runtime::dense;

class Comparisons : public testing::Test {
 protected:
  Comparisons() { bench_.libraries.push_back(OpenOneDnn(false)); }

  void ExpectAgreement(const Comparison& comparison) {
    EXPECT_THAT(comparison.contenders,
                testing::Contains(testing::Field(&Contender::column, kOneDnn)));
    EXPECT_NO_THROW(Check(comparison, bench_.arena));
  }

  const runtime::LibraryThreads threads_{2};
  Bench bench_ = {{dense::HostRoutines(), 2}};
};

TEST_F(Comparisons, AllMethodsAgree) {
  for (const Direction direction : plan::EnumValuesConvolutionKind()) {
    ExpectAgreement(CompareLinear(bench_, {96, 40, 70, true, true, 24}, direction));
    ExpectAgreement(
        CompareConvolution(bench_, dense::PrepareWinograd, {2, 7, 32, 48, 3}, direction));
    ExpectAgreement(
        CompareConvolution(bench_, dense::PrepareDepthwise, {2, 9, 24, 24, 3, 1, 24}, direction));
    ExpectAgreement(
        CompareConvolution(bench_, dense::PreparePointwise, {2, 5, 24, 40, 1}, direction));
  }
  ExpectAgreement(CompareRecurrent(bench_, 5, 100, 30));
  for (const bool gradient : {false, true})
    ExpectAgreement(CompareAttention(bench_, {2, 80, 4, 16, true, 2}, gradient));
}

TEST_F(Comparisons, AMethodThatLeavesTheLastResultInPlaceIsRefused) {
  Comparison comparison = CompareRecurrent(bench_, 4, 8, 8);
  comparison.contenders.push_back({kMkl, "idle", [](Addresses) {}});
  EXPECT_THAT([&] { Check(comparison, bench_.arena); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("idle")));
}

TEST_F(Comparisons, AWrongElementIsRefused) {
  Comparison comparison = CompareRecurrent(bench_, 4, 8, 8);
  comparison.contenders.push_back(
      {kMkl, "wrong", [run = comparison.contenders[0].run](Addresses t) {
         run(t);
         t[2][31] += 0.01F;
       }});
  EXPECT_THAT([&] { Check(comparison, bench_.arena); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("wrong")));
}

}  // namespace
}  // namespace lockstep::benchmarks
