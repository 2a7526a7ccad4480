#include "ops/size/size.h"

#include <map>
#include <random>

#include "gtest/gtest.h"
#include "llvm/Support/MathExtras.h"
#include "ops/size/facts.h"

namespace lockstep {
namespace {

class SizeTest : public testing::Test {
 protected:
  const Size n = Size::symbol("n");
  const Size t = Size::symbol("t");
  const Size i = Size::symbol("i");
  const Size j = Size::symbol("j");
};

TEST_F(SizeTest, EqualPolynomialsHaveOneSpelling) {
  EXPECT_EQ((n + 1) * (t - 1), t * n - n + t - 1);
  EXPECT_EQ((floorDiv(t - 1, 2) + 1).str(), "(t + 1) // 2");
  EXPECT_EQ(floorDiv(floorDiv(t + 1, 2) + 1, 2).str(), "(t + 3) // 4");
  EXPECT_EQ((-floorDiv(t, 2)).str(), "-(t // 2)");
  EXPECT_EQ(min(n, t), min(t, n));
}

TEST_F(SizeTest, DividesByPolynomials) {
  EXPECT_EQ(exactDiv(8 * n * (t - 1), t - 1), 8 * n);
  EXPECT_EQ(exactDiv(8 * n + 1, n), std::nullopt);
  EXPECT_EQ(exactDiv(n, 0), std::nullopt);
}

TEST_F(SizeTest, SplittingAnIndexAndJoiningItCancels) {
  const Shape shape = {n, t - 1, 4};
  EXPECT_EQ(linearize(delinearize(i, shape), shape), i);
}

TEST_F(SizeTest, LoopRangesRemoveQuotients) {
  Facts facts = Facts::insideLoops();
  facts.addIndex("i", n);
  facts.addIndex("j", 4 * t);
  const Shape index = facts.simplify(delinearize(i * 4 * t + j, {n, t, 4}));
  EXPECT_EQ(str(index), "[i, j // 4, j - 4*(j // 4)]");
}

TEST_F(SizeTest, AnySizeMayBeZero) {
  Facts facts;
  EXPECT_EQ(facts.decide(lessEqual(1, n)), Answer::Unknown);
  EXPECT_EQ(facts.decide(lessEqual(n, n * t)), Answer::Unknown);
  EXPECT_EQ(facts.decide(equal(n, t)), Answer::Unknown);
  EXPECT_EQ(facts.decide(equal(n, n + t + 1)), Answer::No);
  EXPECT_EQ(facts.decide(notEqual(n * 4 + t * 6, 1)), Answer::Yes);
  EXPECT_EQ(facts.decide(notEqual(n * 4 + t * 6, 10)), Answer::Unknown);
  facts.assume(allOf({lessEqual(1, t), lessEqual(t, 64)}));
  EXPECT_EQ(facts.decide(lessEqual(n, n * t)), Answer::Yes);
  EXPECT_EQ(facts.simplify(min(t, 64)), t);
}

// An expression, and its value worked out with plain integers.
struct Sample {
  Size size;
  int64_t value;
};

Sample randomExpression(std::mt19937& random, const std::map<std::string, int64_t>& values,
                        int depth) {
  if (depth == 0 && random() % 3 == 0) {
    const int64_t constant = static_cast<int64_t>(random() % 11) - 2;
    return {constant, constant};
  }
  if (depth == 0) {
    const auto& [name, value] = *std::next(values.begin(), static_cast<int>(random() % 4));
    return {Size::symbol(name), value};
  }
  const Sample a = randomExpression(random, values, depth - 1);
  const Sample b = randomExpression(random, values, static_cast<int>(random() % depth));
  switch (random() % 7) {
    case 0:
      return {a.size - b.size, a.value - b.value};
    case 1:
      return {a.size * b.size, a.value * b.value};
    case 2:
      return {min(a.size, b.size), std::min(a.value, b.value)};
    case 3:
      return {max(a.size, b.size), std::max(a.value, b.value)};
    case 4:
    case 5:
      if (b.value <= 0 || !Facts().proves(lessEqual(0, b.size))) return {a.size, a.value};
      return {floorDiv(a.size, b.size), llvm::divideFloorSigned(a.value, b.value)};
    default:
      return {a.size + b.size, a.value + b.value};
  }
}

TEST_F(SizeTest, RewritesAndProofsAgreeWithArithmetic) {
  std::mt19937 random(1);
  Facts facts;
  facts.addIndex("i", n);
  facts.addIndex("j", 4);
  int decided = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const auto rows = static_cast<int64_t>(1 + random() % 9);
    const std::map<std::string, int64_t> values = {
        {"n", rows}, {"t", random() % 9}, {"i", random() % rows}, {"j", random() % 4}};
    auto valueOf = [&](llvm::StringRef name) { return values.at(name.str()); };
    const auto [size, value] = randomExpression(random, values, 4);
    ASSERT_EQ(size.evaluate(valueOf), value) << size.str();
    ASSERT_EQ(facts.simplify(size).evaluate(valueOf), value) << size.str();
    ASSERT_EQ(size.substitute("t", values.at("t")).evaluate(valueOf), value) << size.str();
    const Answer answer = facts.decide(lessEqual(0, size));
    if (answer == Answer::Unknown) continue;
    ++decided;
    ASSERT_EQ(answer == Answer::Yes, value >= 0) << size.str();
  }
  EXPECT_GT(decided, 10000);
}

}  // namespace
}  // namespace lockstep
