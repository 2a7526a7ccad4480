#include "runtime/base/text.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "utf8.h"

namespace lockstep::runtime {

std::string Printable(std::string_view text) {
  std::u32string characters = utf8::utf8to32(utf8::replace_invalid(text));
  std::erase_if(characters,
                [](char32_t code) { return code < 0x20 || (code >= 0x7f && code < 0xa0); });
  return utf8::utf32to8(characters);
}

std::string Quoted(std::string_view name) { return absl::StrCat("'", Printable(name), "'"); }

std::string QuotedList(const std::vector<std::string>& names) {
  if (names.empty()) return "nothing";
  const size_t shown = std::min<size_t>(names.size(), 12);
  std::string result;
  for (size_t i = 0; i < shown; ++i) absl::StrAppend(&result, i > 0 ? ", " : "", Quoted(names[i]));
  if (shown < names.size()) absl::StrAppend(&result, " and ", names.size() - shown, " more");
  return result;
}

std::string FormatShape(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024; ++unit) amount /= 1024;
  return absl::StrFormat("%.1f %s", amount, kUnits[unit]);
}

std::optional<int64_t> ParseBytes(std::string_view text) {
  const size_t digits = std::min(text.size(), text.find_first_not_of("0123456789."));
  const std::string unit = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text.substr(digits)));
  double value = 0;
  if (!absl::SimpleAtod(text.substr(0, digits), &value)) return std::nullopt;
  if (!unit.empty() && unit != "b") {
    const size_t power = std::string_view("kmgt").find(unit[0]);
    const std::string rest = unit.substr(1);
    if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "ib"))
      return std::nullopt;
    value *= std::pow(rest == "b" ? 1000 : 1024, power + 1);
  }
  if (value < 1 || value > 0x1p59) return std::nullopt;
  return static_cast<int64_t>(value);
}

std::string FormatCount(int64_t count) {
  std::string digits = absl::StrCat(count);
  const size_t first_group_end = count < 0 ? 4 : 3;
  for (size_t end = digits.size(); end > first_group_end; end -= 3) digits.insert(end - 3, ",");
  return digits;
}

std::string CountOf(int64_t count, std::string_view noun) {
  const char* plural = noun.ends_with("ch") && noun != "epoch" ? "es" : "s";
  return absl::StrCat(FormatCount(count), " ", noun, count == 1 ? "" : plural);
}

}  // namespace lockstep::runtime
