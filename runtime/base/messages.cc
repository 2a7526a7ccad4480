#include "runtime/base/messages.h"

#include <iostream>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "runtime/base/text.h"

namespace lockstep::runtime {

void PrintError(std::string_view message) {
  std::string text = "error: ";
  for (const std::string_view line : absl::StrSplit(message, '\n')) {
    absl::StrAppend(&text, Printable(line), "\n");
  }
  std::cerr << text;
}

absl::Status Print(std::string_view text) {
  if (std::cout << text << std::flush) return absl::OkStatus();
  return absl::UnavailableError("cannot write to the standard output");
}

void PrintWarning(std::string_view message) {
  std::cerr << "warning: " + Printable(message) + "\n";
}

}  // namespace lockstep::runtime
