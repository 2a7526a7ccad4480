#include "runtime/plan/share.h"

#include <numeric>
#include <random>

#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {

using Offsets = std::vector<int64_t>;

Offsets OffsetsOf(const Share& share) {
  Offsets offsets;
  share.ForEachRange([&](Shard range) {
    for (int64_t i = 0; i < range.bytes; ++i) offsets.push_back(range.offset + i);
  });
  return offsets;
}

// What plan.fbs says of a state, for elements of one byte.
Offsets Expected(int64_t bytes, const Division& division, const MeshPlace& place) {
  const auto is_own = [&](int64_t index, int64_t count, plan::MeshAxis axis) {
    const auto [rank, ranks] = place.Along(axis);
    return index / ((count + ranks - 1) / ranks) == rank;
  };
  if (division.stage >= 0 && division.stage != place.Along(plan::MeshAxis::Pipeline).rank)
    return {};
  Offsets left;
  for (int64_t i = 0; i < bytes; ++i) {
    if (division.rows == 0 ||
        is_own(i / division.inner % division.rows, division.rows, plan::MeshAxis::Tensor))
      left.push_back(i);
  }
  Offsets own;
  for (int64_t i = 0; i < std::ssize(left); ++i) {
    if (!division.sharded || is_own(i, std::ssize(left), plan::MeshAxis::Data))
      own.push_back(left[i]);
  }
  return own;
}

std::vector<std::byte> ValuesAt(const Offsets& offsets) {
  std::vector<std::byte> values(offsets.size());
  std::ranges::transform(offsets, values.begin(), [](int64_t at) { return std::byte(at + 1); });
  return values;
}

TEST(Share, MovesATensorFromAnyDivisionToAnyOther) {
  std::mt19937 random(1);
  const auto draw = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  for (int trial = 0; trial < 1000; ++trial) {
    const std::array<int64_t, 3> shape = {draw(0, 4), draw(1, 6), draw(1, 5)};
    const int64_t bytes = shape[0] * shape[1] * shape[2];
    const auto divide = [&] {
      const MeshShape mesh{draw(1, 3), draw(1, 5), draw(1, 2), draw(1, 2)};
      const std::array<std::pair<int64_t, int64_t>, 4> cuts = {
          {{0, 0}, {shape[0], shape[1] * shape[2]}, {shape[1], shape[2]}, {shape[2], 1}}};
      const auto [rows, inner] = cuts[draw(0, 3)];
      return std::pair(mesh, Division{draw(-1, mesh.pipeline - 1), rows, inner, draw(0, 1) == 1});
    };
    const auto [from_mesh, from] = divide();
    const auto [to_mesh, to] = divide();
    const MeshPlace reader{draw(0, to_mesh.ranks() - 1), to_mesh};
    const Share wanted = ShareOf(bytes, 1, to, reader);
    ASSERT_EQ(OffsetsOf(wanted), Expected(bytes, to, reader));
    ASSERT_EQ(OffsetsOf(wanted.WithWidth(1, 4)), OffsetsOf(ShareOf(4 * bytes, 4, to, reader)));

    std::vector<std::byte> found(wanted.bytes());
    int64_t copied = 0;
    for (MeshPlace holder{0, from_mesh}; holder.rank < from_mesh.ranks(); ++holder.rank) {
      const Share held = ShareOf(bytes, 1, from, holder);
      if (HoldsFirstCopy(from, holder))
        copied += CopyCommon(held, ValuesAt(OffsetsOf(held)), wanted, found);
    }
    ASSERT_EQ(copied, wanted.bytes());
    ASSERT_EQ(found, ValuesAt(OffsetsOf(wanted)));
  }
}

TEST(Share, IsCutIntoChunksThatItContains) {
  const Share share = ShareOf(int64_t{28} << 20, 4, {.rows = 7, .inner = 1024}, {1, {.tensor = 2}});
  int64_t done = 0;
  for (const Share& chunk : share.Chunks()) {
    EXPECT_TRUE(share.Contains(chunk));
    EXPECT_FALSE(share.Contains(Share(chunk.Extent())));
    EXPECT_EQ(share.OffsetOf(chunk), done);
    done += chunk.bytes();
  }
  EXPECT_EQ(share.Chunks().size(), 3U);
  EXPECT_EQ(done, int64_t{12} << 20);
}

}  // namespace
}  // namespace lockstep::runtime
