#include "runtime/backends/cpu/dense/zeros.h"
#include <array>
#include <cstring>

namespace lockstep::runtime::dense {
namespace {

bool StartsEmpty(const Rows& rows, int64_t row) {
  const float* first = rows.data + row * rows.stride;
  return std::all_of(first, first + std::min(rows.length, kLine), [](float x) { return x == 0; });
}

bool SeemsSpare(const Rows& rows, int64_t row, Spare spare) {
  const Rows starts = {rows.data, rows.count, rows.stride, std::min(rows.length, kLine)};
  return StartsEmpty(rows, row) || (spare == Spare::kEmptyOrRepeated && IsRepeated(starts, row));
}

}  // namespace

bool IsFinite(const Routines& routines, const Matrix& x, int64_t rows, int64_t columns) {
  return x.column == 1 || columns == 1 ? routines.vanishes(x.data, x.row, rows, columns, 0)
                                       : routines.vanishes(x.data, x.column, columns, rows, 0);
}

// From short runs that are spread evenly over the rows and over the columns.
double ShareOfZeros(const Matrix& x, int64_t rows, int64_t columns) {
  if (x.column != 1) return x.row == 1 ? ShareOfZeros(x.Transposed(), columns, rows) : 0;
  constexpr int64_t kRuns = 32, kRun = 8, kShuffle = 13;
  int zeros = 0;
  for (int64_t i = 0; i < kRuns; ++i) {
    const float* run = x.At(rows * i / kRuns, (columns - kRun) * (i * kShuffle % kRuns) / kRuns);
    for (int64_t j = 0; j < kRun; ++j) zeros += run[j] == 0 ? 1 : 0;
  }
  return 1.0 * zeros / (kRuns * kRun);
}

bool IsEmpty(const Routines& routines, const Rows& rows, int64_t row) {
  return StartsEmpty(rows, row) &&
         routines.vanishes(rows.data + row * rows.stride, 0, 1, rows.length, 1);
}

bool IsRepeated(const Rows& rows, int64_t row) {
  const float* first = rows.data + row * rows.stride;
  return row > 0 && std::memcmp(first, first - rows.stride, rows.length * sizeof(float)) == 0;
}

std::optional<Picks> PickRows(const Routines& routines, const Rows& rows, Spare spare) {
  // A prime, so that the sample is not in step with the sequences of a batch.
  constexpr int64_t kSamples = 31, kFew = 1;
  if (rows.count < kLine || rows.count > INT32_MAX) return std::nullopt;
  int64_t found = 0;
  for (int64_t i = 0; i < kSamples; ++i)
    found += SeemsSpare(rows, rows.count * (2 * i + 1) / (2 * kSamples), spare) ? 1 : 0;
  if (found <= kFew) return std::nullopt;
  Picks picks;
  picks.numbers.reserve(rows.count + kPicksAhead);
  int32_t empty = -1;
  int32_t like = -1;  // the picked row that equals the one at hand
  for (int32_t row = 0; row < rows.count; ++row) {
    const int32_t before = like;
    if (IsEmpty(routines, rows, row)) {
      like = empty = empty < 0 ? row : empty;
    } else if (spare == Spare::kEmpty || !IsRepeated(rows, row)) {
      like = row;
    }
    if (like == row) {
      picks.numbers.push_back(row);
    } else if (like == before && before != row - 1) {
      ++picks.gaps.back().count;
    } else {
      picks.gaps.push_back({row, 1, like});
    }
  }
  picks.count = std::ssize(picks.numbers);
  if (picks.count == rows.count) return std::nullopt;
  picks.numbers.resize(picks.count + kPicksAhead, picks.numbers.back());
  return picks;
}

Bounds EvenCuts(const Rows& rows, int64_t parts, Spare spare) {
  constexpr int64_t kSamples = 48;
  constexpr int64_t kFull = 8;  // what a row costs, if a spare one costs 1
  if (rows.count < kSamples || 2 * parts > kSamples) return {};
  std::array<int64_t, kSamples + 1> before{};  // each sample's stretch of rows
  for (int64_t i = 0; i < kSamples; ++i)
    before[i + 1] =
        before[i] +
        (SeemsSpare(rows, rows.count * (2 * i + 1) / (2 * kSamples), spare) ? 1 : kFull);
  if (before.back() == kFull * kSamples) return {};
  Bounds cuts = {0};
  for (int64_t part = 1, i = 1; part < parts; ++part, ++i) {
    while (i + parts - part < kSamples &&
           (before[i] + before[i + 1]) * parts < 2 * part * before.back())
      ++i;
    cuts.push_back(rows.count * i / kSamples);
  }
  cuts.push_back(rows.count);
  return cuts;
}

}  // namespace lockstep::runtime::dense
