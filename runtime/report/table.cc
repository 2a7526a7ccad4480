#include "runtime/report/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "runtime/base/text.h"

namespace lockstep::runtime {
namespace {

// A longer cell pushes the rest of its own row along, rather than widening every row.
constexpr size_t kMaxColumnWidth = 64;

size_t WidthOf(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

Table::Table(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    right_aligned_.push_back(heading.starts_with('>'));
    if (right_aligned_.back()) heading.erase(0, 1);
  }
  Add(std::move(headings));
}

void Table::Add(std::vector<std::string> row) {
  for (std::string& cell : row) cell = Printable(cell);
  rows_.push_back(std::move(row));
}

std::string Table::Format() const {
  if (rows_.size() == 1) return "  none\n";
  std::vector<size_t> widths(right_aligned_.size());
  for (size_t column = 0; column < widths.size(); ++column) {
    size_t& width = widths[column];
    for (size_t row = 1; row < rows_.size(); ++row) {
      width = std::max(width, std::min(kMaxColumnWidth, WidthOf(rows_[row][column])));
    }
    if (width > 0) width = std::max(width, WidthOf(rows_[0][column]));
  }
  std::string text;
  for (const std::vector<std::string>& row : rows_) {
    std::string line;
    for (size_t column = 0; column < widths.size(); ++column) {
      if (widths[column] == 0) continue;
      const std::string& cell = row[column];
      const std::string padding(widths[column] - std::min(widths[column], WidthOf(cell)), ' ');
      absl::StrAppend(&line, "  ", right_aligned_[column] ? padding + cell : cell + padding);
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

}  // namespace lockstep::runtime
