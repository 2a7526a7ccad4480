#include "runtime/base/text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace lockstep::runtime {
namespace {

struct Character {
  char32_t code;
  std::string_view spelling;
};

// Removes the first character of a text that is not empty.
Character TakeCharacter(std::string_view& text) {
  constexpr std::array<char32_t, 5> kSmallestOfLength = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text[0]);
  const size_t length = lead < 0x80 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  char32_t code = length == 1 ? lead : lead & (0x7fU >> length);
  bool valid = (lead < 0x80 || (lead >= 0xc0 && lead < 0xf8)) && length <= text.size();
  for (size_t i = 1; valid && i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    valid = (next & 0xc0) == 0x80;
    code = code << 6 | (next & 0x3f);
  }
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  if (!valid || surrogate || code < kSmallestOfLength[length] || code > 0x10ffff) {
    text.remove_prefix(1);
    return {0xfffd, "\ufffd"};
  }
  const Character character{code, text.substr(0, length)};
  text.remove_prefix(length);
  return character;
}

bool IsControl(char32_t code) { return code < 0x20 || (code >= 0x7f && code < 0xa0); }

}  // namespace

std::string Printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const Character character = TakeCharacter(text);
    if (!IsControl(character.code)) result += character.spelling;
  }
  return result;
}

std::string JsonString(std::string_view text) {
  std::string result = "\"";
  while (!text.empty()) {
    const Character character = TakeCharacter(text);
    if (IsControl(character.code)) {
      absl::StrAppendFormat(&result, "\\u%04x", static_cast<uint32_t>(character.code));
      continue;
    }
    if (character.code == '"' || character.code == '\\') result += '\\';
    result += character.spelling;
  }
  return result + '"';
}

std::string JsonNumber(double value) {
  if (std::isnan(value)) return R"("NaN")";
  if (std::isinf(value)) return value > 0 ? R"("Infinity")" : R"("-Infinity")";
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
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
