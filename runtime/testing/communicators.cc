#include "runtime/testing/communicators.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <ranges>

#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {

using plan::MeshAxis;
using Floats32 = std::vector<float>;

constexpr int64_t kWidth = sizeof(float);

// [outer, rows, inner] whole numbers, whose sums are exact.
struct Cube {
  Cube(int64_t outer, int64_t rows, int64_t inner, int salt)
      : outer(outer), rows(rows), inner(inner), values(outer * rows * inner) {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = static_cast<float>((i + 131 * salt) % 8191 + 1);
    }
  }

  // Rows that do not exist are zeros.
  [[nodiscard]] Floats32 Rows(int64_t first, int64_t count) const {
    Floats32 part(outer * count * inner);
    for (int64_t i = 0; i < outer; ++i) {
      for (int64_t row = std::max<int64_t>(first, 0); row < std::min(first + count, rows); ++row) {
        std::copy_n(values.begin() + (i * rows + row) * inner, inner,
                    part.begin() + (i * count + row - first) * inner);
      }
    }
    return part;
  }

  int64_t outer, rows, inner;
  Floats32 values;
};

struct Share {
  int64_t first, count;
};

Share EvenShare(int64_t things, RankPlace place) {
  const int64_t run = (things + place.ranks - 1) / place.ranks;
  const int64_t first = std::min(things, place.rank * run);
  return {first, std::min(run, things - first)};
}

// Starts collectives along one axis, and notes what each must give. Every rank draws the same
// sizes, but each group has its own values.
class Exercise {
 public:
  struct Expected {
    std::string what;
    const std::byte* result;
    Floats32 values;
  };

  Exercise(const RankUnderTest& rank, MeshAxis axis, std::mt19937& random, int width,
           std::vector<Expected>& expected)
      : rank_(rank),
        axis_(axis),
        place_(rank.place.Along(axis)),
        group_(rank.place.Peer(axis, 0)),
        random_(random),
        width_(width),
        expected_(expected) {}

  void AllReduce() {
    const int64_t count = Draw(0, 9) * Draw(1, width_);
    std::byte* data = rank_.memory.Put(Cube(1, count, 1, rank_.place.rank).values);
    expected_.push_back({Name("AllReduce"), data, Sum(1, count, 1).values});
    ASSERT_OK(rank_.communicator.AllReduce(axis_, {{Summed(data, count)}}));
  }

  void AllGather(bool even) {
    const auto [rows, own] = Divide(even);
    const Cube whole = NewCube(rows);
    std::byte* to = Expect("AllGather", whole.values);
    ASSERT_OK(rank_.communicator.AllGather(
        axis_, {rank_.memory.Put(whole.Rows(own.first, own.count)), whole.outer,
                own.count * whole.inner * kWidth, std::span(to, whole.values.size() * kWidth),
                even ? whole.inner * kWidth : 0}));
  }

  void ReduceScatter(bool even) {
    const auto [rows, own] = Divide(even);
    const Cube shape = NewCube(rows);
    const Cube part(shape.outer, rows, shape.inner, rank_.place.rank);
    std::byte* to =
        Expect("ReduceScatter", Sum(part.outer, rows, part.inner).Rows(own.first, own.count));
    ASSERT_OK(rank_.communicator.ReduceScatter(
        axis_, {Summed(rank_.memory.Put(part.values), std::ssize(part.values)), part.outer,
                own.count * part.inner * kWidth, to, even ? part.inner * kWidth : 0}));
  }

  void Halo() {
    const auto [rows, own] = Divide(/*even=*/true);
    const Cube whole = NewCube(rows);
    const int64_t start = Draw(-3, 1);
    const int64_t stride = Draw(0, 4);
    const int64_t count = Draw(0, 7);
    std::byte* to = Expect("Halo", whole.Rows(start + place_.rank * stride, count));
    ASSERT_OK(rank_.communicator.Halo(
        axis_, {rank_.memory.Put(whole.Rows(own.first, own.count)), to, whole.outer, rows,
                whole.inner * kWidth, start, stride, count}));
  }

  void AllToAll() {
    const auto [rows, own_rows] = Divide(/*even=*/true);
    const auto [columns, own_columns] = Divide(/*even=*/true);
    const int64_t inner = Draw(1, width_);
    const Cube by_column(rows, columns, inner, group_);
    const Cube by_row(1, rows, columns * inner, group_);
    std::byte* to = Expect("AllToAll", by_row.Rows(own_rows.first, own_rows.count));
    ASSERT_OK(rank_.communicator.AllToAll(
        axis_, {rank_.memory.Put(by_column.Rows(own_columns.first, own_columns.count)), to, rows,
                columns, inner * kWidth}));
  }

 private:
  int64_t Draw(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }

  // How many rows there are, and this rank's.
  std::pair<int64_t, Share> Divide(bool even) {
    if (even) {
      const int64_t rows = Draw(0, 3 * place_.ranks);
      return {rows, EvenShare(rows, place_)};
    }
    std::vector<int64_t> starts = {0};
    for (int rank = 0; rank < place_.ranks; ++rank) starts.push_back(starts.back() + Draw(0, 3));
    return {starts.back(), {starts[place_.rank], starts[place_.rank + 1] - starts[place_.rank]}};
  }

  Cube NewCube(int64_t rows) {
    const int64_t outer = std::array{0, 1, 1, 2, 3, 5}[Draw(0, 5)];
    return {outer, rows, Draw(1, width_), group_};
  }

  [[nodiscard]] Cube Sum(int64_t outer, int64_t rows, int64_t inner) const {
    Cube sum(outer, rows, inner, group_);
    for (int other = 1; other < place_.ranks; ++other) {
      const Cube part(outer, rows, inner, rank_.place.Peer(axis_, other));
      std::ranges::transform(sum.values, part.values, sum.values.begin(), std::plus<>());
    }
    return sum;
  }

  static ReducedBuffer Summed(std::byte* data, int64_t count) {
    return {data, count * kWidth, plan::DType::F32, plan::Reduction::Sum};
  }

  [[nodiscard]] std::string Name(const char* what) const {
    return std::string(what) + " along " + plan::EnumNameMeshAxis(axis_);
  }

  // Returns room for the result.
  std::byte* Expect(const char* what, Floats32 values) {
    std::byte* result = rank_.memory.Put(Floats32(values.size(), -1));
    expected_.push_back({Name(what), result, std::move(values)});
    return result;
  }

  const RankUnderTest& rank_;
  const MeshAxis axis_;
  const RankPlace place_;
  const int group_;
  std::mt19937& random_;
  const int width_;
  std::vector<Expected>& expected_;
};

}  // namespace

std::byte* TestMemory::Put(const std::vector<float>& values) {
  return reinterpret_cast<std::byte*>(tensors_.emplace_back(values).data());
}

std::vector<float> TestMemory::Get(const std::byte* from, int64_t count) {
  const auto* first = reinterpret_cast<const float*>(from);
  return {first, first + count};
}

void CheckCollectives(const RankUnderTest& rank, int seed, int width) {
  std::mt19937 random(seed);
  std::vector<Exercise::Expected> expected;
  for (const MeshAxis axis : {MeshAxis::Data, MeshAxis::Tensor, MeshAxis::Context}) {
    Exercise exercise(rank, axis, random, width, expected);
    exercise.AllReduce();
    for (const bool even : {true, false}) {
      exercise.AllGather(even);
      exercise.ReduceScatter(even);
    }
    exercise.Halo();
    exercise.AllToAll();
  }
  int64_t later = std::ssize(expected);
  for (const auto& [what, result, values] : expected) {
    ASSERT_OK(rank.communicator.Await(--later));
    EXPECT_TRUE(rank.memory.Get(result, std::ssize(values)) == values)
        << what << " on rank " << rank.place.rank << " with seed " << seed;
  }
}

void CheckLanes(const RankUnderTest& rank, int width) {
  constexpr int kMessages = 3;  // the first is empty
  const auto [stage, stages] = rank.place.Along(MeshAxis::Pipeline);
  std::vector<Lane> lanes;
  for (int from = 0; from < stages; ++from) {
    for (int to = 0; to < stages; ++to) {
      if (from != to) lanes.insert(lanes.end(), {{from, to, false}, {from, to, true}});
    }
  }
  const auto message = [&](Lane lane, int number) {
    const int sender = rank.place.Peer(MeshAxis::Pipeline, lane.from);
    return Cube(1, number, width, (sender * stages + lane.to) * 2 + (lane.early ? 1 : 0)).values;
  };
  Communicator& link = rank.communicator;
  ASSERT_OK(link.Prepare(lanes));
  for (const Lane lane : lanes) {
    for (int number = 0; lane.from == stage && number < kMessages; ++number) {
      const Floats32 values = message(lane, number);
      ASSERT_OK(link.Send(lane, {rank.memory.Put(values), values.size() * kWidth}));
    }
  }
  for (const Lane lane : std::views::reverse(lanes)) {
    for (int number = 0; lane.to == stage && number < kMessages; ++number) {
      const Floats32 values = message(lane, number);
      std::byte* room = rank.memory.Put(Floats32(values.size()));
      ASSERT_OK(link.Receive(lane, {room, values.size() * kWidth}));
      EXPECT_TRUE(rank.memory.Get(room, std::ssize(values)) == values);
    }
  }
  for (const Lane lane : lanes) {
    for (int number = 0; lane.from == stage && number < kMessages; ++number) {
      ASSERT_OK(link.FinishSend(lane));
    }
  }
}

}  // namespace lockstep::runtime
