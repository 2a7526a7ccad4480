#include "runtime/backends/cpu/dense/zeros.h"
#include <array>

namespace lockstep::runtime::dense {
namespace {

bool StartsEmpty(const Rows& rows, int64_t row) {
  const float* first = rows.data + row * rows.stride;
  return std::all_of(first, first + std::min(rows.length, kLine), [](float x) { return x == 0; });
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

std::optional<Picks> PickRows(const Routines& routines, const Rows& rows) {
  // A prime, so that the sample is not in step with the sequences of a batch.
  constexpr int64_t kSamples = 31, kFew = 1;
  if (rows.count < kLine || rows.count > INT32_MAX) return std::nullopt;
  int64_t found = 0;
  for (int64_t i = 0; i < kSamples; ++i)
    found += StartsEmpty(rows, rows.count * (2 * i + 1) / (2 * kSamples)) ? 1 : 0;
  if (found <= kFew) return std::nullopt;
  Picks picks;
  picks.numbers.reserve(rows.count + kPicksAhead);
  for (int32_t row = 0; row < rows.count; ++row) {
    if (IsEmpty(routines, rows, row)) {
      if (picks.empty >= 0) continue;
      picks.empty = row;
    }
    picks.numbers.push_back(row);
  }
  picks.count = std::ssize(picks.numbers);
  if (picks.count == rows.count) return std::nullopt;
  picks.numbers.resize(picks.count + kPicksAhead, picks.numbers.back());
  return picks;
}

Bounds EvenCuts(const Rows& rows, int64_t parts) {
  constexpr int64_t kSamples = 48;
  constexpr int64_t kFull = 8;  // what a row costs, if an empty one costs 1
  if (rows.count < kSamples || 2 * parts > kSamples) return {};
  std::array<int64_t, kSamples + 1> before{};  // each sample's stretch of rows
  for (int64_t i = 0; i < kSamples; ++i)
    before[i + 1] =
        before[i] + (StartsEmpty(rows, rows.count * (2 * i + 1) / (2 * kSamples)) ? 1 : kFull);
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
