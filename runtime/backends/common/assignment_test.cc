#include "runtime/backends/common/assignment.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {

double Total(const std::vector<float>& cost, int64_t queries, std::span<const int64_t> chosen) {
  double total = 0;
  for (int64_t target = 0; target < std::ssize(chosen); ++target) {
    total += cost.at(target * queries + chosen[target]);
  }
  return total;
}

double BruteForce(const std::vector<float>& cost, int64_t count, int64_t queries) {
  std::vector<int64_t> order(queries);
  std::iota(order.begin(), order.end(), 0);
  double best = INFINITY;
  do {
    best = std::min(best, Total(cost, queries, std::span(order).first(count)));
  } while (std::ranges::next_permutation(order).found);
  return best;
}

TEST(Assignment, MatchesBruteForce) {
  std::mt19937 random(1);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  int impossible = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t queries = below(7);
    const int64_t count = below(queries + 1);
    const int64_t targets = count + below(3);
    // Few distinct costs make ties. Sixteenths add up exactly.
    const int64_t levels = trial % 2 == 0 ? 3 : 1000;
    std::vector<float> cost(targets * queries, NAN);
    for (float& value : std::span(cost).first(count * queries)) {
      value =
          trial % 3 == 0 && below(2) == 0 ? INFINITY : static_cast<float>(below(levels)) / 16 - 20;
    }
    std::vector<int64_t> out(targets, -7);
    const absl::Status status =
        SolveAssignments({cost.data(), &count, out.data(), 1, targets, queries});
    const double best = BruteForce(cost, count, queries);
    if (std::isinf(best)) {
      EXPECT_ERROR(status, "every assignment has an infinite cost");
      ++impossible;
      continue;
    }
    ASSERT_OK(status);
    EXPECT_EQ(std::ssize(std::set(out.begin(), out.begin() + count)), count);
    EXPECT_EQ(Total(cost, queries, std::span(out).first(count)), best);
    EXPECT_THAT(std::vector(out.begin() + count, out.end()), testing::Each(0));
  }
  EXPECT_GT(impossible, 50);
}

TEST(Assignment, NamesTheRowAndTheCause) {
  const auto solve = [](int64_t count, float last_cost) {
    const std::vector<float> cost = {1, 2, 3, 4, 5, 6, 1, 2, 3, last_cost, 5, 6};
    const std::vector<int64_t> counts = {2, count};
    std::vector<int64_t> out(6);
    return ErrorOf(SolveAssignments({cost.data(), counts.data(), out.data(), 2, 3, 2, 10}));
  };
  EXPECT_EQ(solve(1, NAN), "no error");
  EXPECT_EQ(solve(2, NAN), "cannot assign row 11: the cost of target 1 and query 1 is NaN");
  EXPECT_EQ(solve(2, -INFINITY), "cannot assign row 11: the cost of target 1 and query 1 is -inf");
  EXPECT_EQ(solve(-1, 0), "cannot assign row 11: its count of targets is -1");
  EXPECT_EQ(solve(3, 0), "cannot assign row 11: it has more targets (3) than queries (2)");
  EXPECT_THAT(solve(4, 0), testing::EndsWith("is 4, but there are costs for 3"));
}

}  // namespace
}  // namespace lockstep::runtime
