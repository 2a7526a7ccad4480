#include "runtime/backends/common/assignment.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kNone = -1;

class Matcher {
 public:
  // `cost` is [query_of.size(), queries], and holds no NaN or -inf.
  Matcher(const float* cost, int64_t queries, std::span<int64_t> query_of)
      : cost_(cost), queries_(queries), query_of_(query_of), target_prices_(query_of.size()) {}

  // Matches one more target, moving the earlier ones as needed. False if no finite cost allows it.
  bool Add(int64_t target) {
    const int64_t end = FindPath(target);
    if (end == kNone) return false;
    Reprice(target, queries_[end].distance);
    query_of_[target] = kNone;
    for (int64_t query = end; query != kNone;) {
      const int64_t taker = queries_[query].target = queries_[query].reached_from;
      query = std::exchange(query_of_[taker], query);
    }
    return true;
  }

 private:
  struct Query {
    double price = 0;
    int64_t target = kNone;

    // Of the search in progress.
    double distance = kInfinity;
    int64_t reached_from = kNone;
    bool settled = false;
  };

  // The nearest free query.
  int64_t FindPath(int64_t target) {
    for (Query& query : queries_) query = {query.price, query.target};
    for (double travelled = 0;;) {
      const int64_t nearest = Relax(target, travelled);
      if (nearest == kNone) return kNone;
      Query& query = queries_[nearest];
      query.settled = true;
      if (query.target == kNone) return nearest;
      target = query.target;
      travelled = query.distance;
    }
  }

  // Tries the pairs of a target that is `travelled` away, and returns the nearest unsettled query.
  int64_t Relax(int64_t target, double travelled) {
    const float* costs = cost_ + target * std::ssize(queries_);
    const double offset = travelled - target_prices_[target];
    int64_t nearest = kNone;
    double least = kInfinity;
    for (int64_t i = 0; i < std::ssize(queries_); ++i) {
      Query& query = queries_[i];
      if (query.settled) continue;
      if (const double distance = offset + costs[i] - query.price; distance < query.distance) {
        query.distance = distance;
        query.reached_from = target;
      }
      // Among equals a free query is best, for it ends the search.
      if (query.distance < least || (query.distance == least && nearest != kNone &&
                                     query.target == kNone && queries_[nearest].target != kNone)) {
        least = query.distance;
        nearest = i;
      }
    }
    return nearest;
  }

  // Makes the reduced cost 0 along the path just found, which has this length.
  void Reprice(int64_t start, double length) {
    target_prices_[start] += length;
    for (Query& query : queries_) {
      if (!query.settled || query.target == kNone) continue;
      const double slack = length - query.distance;
      query.price -= slack;
      target_prices_[query.target] += slack;
    }
  }

  const float* cost_;
  std::vector<Query> queries_;
  std::span<int64_t> query_of_;
  std::vector<double> target_prices_;
};

absl::Status SolveRow(const AssignCall& call, int64_t row) {
  const int64_t count = call.count[row];
  if (count < 0) return Invalid("its count of targets is ", count);
  if (count > call.targets) {
    return Invalid("its count of targets is ", count, ", but there are costs for ", call.targets);
  }
  if (count > call.queries) {
    return Invalid("it has more targets (", count, ") than queries (", call.queries, ")");
  }
  const float* cost = call.cost + row * call.targets * call.queries;
  for (int64_t i = 0; i < count * call.queries; ++i) {
    if (cost[i] > -kInfinity) continue;
    return Invalid("the cost of target ", i / call.queries, " and query ", i % call.queries, " is ",
                   std::isnan(cost[i]) ? "NaN" : "-inf");
  }
  const std::span<int64_t> out(call.out + row * call.targets, call.targets);
  std::ranges::fill(out, 0);
  Matcher matcher(cost, call.queries, out.first(count));
  for (int64_t target = 0; target < count; ++target) {
    if (!matcher.Add(target)) return Invalid("every assignment has an infinite cost");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SolveAssignments(const AssignCall& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    if (const absl::Status status = SolveRow(call, row); !status.ok()) {
      return WithContext(absl::StrCat("cannot assign row ", call.first_row + row), status);
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
