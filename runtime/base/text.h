// Spelling things for people.
//
// Names come from users' files and may hold any bytes. They are kept as they are, and made safe
// only on the way out: by Printable for a terminal, and by JsonText for a file.

#ifndef RUNTIME_BASE_TEXT_H_
#define RUNTIME_BASE_TEXT_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::runtime {

// `text` without control characters, and with U+FFFD for whatever is not UTF-8.
std::string Printable(std::string_view text);

// 'name'
std::string Quoted(std::string_view name);

// 'a', 'b', 'c' and 40 more
std::string QuotedList(const std::vector<std::string>& names);

// [2, 3]
std::string FormatShape(std::span<const int64_t> shape);

// 1.5 MiB
std::string FormatBytes(int64_t bytes);

// Reads such as "1.5GiB", "500 MB", "2G" (binary) or a plain number. Nothing unless it is positive.
std::optional<int64_t> ParseBytes(std::string_view text);

// 1,234,567
std::string FormatCount(int64_t count);

// "1 row" or "1,200 rows"
std::string CountOf(int64_t count, std::string_view noun);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BASE_TEXT_H_
