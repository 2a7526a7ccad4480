#include "tools/cli/errors.h"

#include <chrono>
#include <iostream>
#include <string>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "runtime/base/text.h"
#include "runtime/job/launcher.h"

namespace lockstep::cli {

void PrintError(std::string_view message) {
  std::string text = "error: ";
  for (const std::string_view line : absl::StrSplit(message, '\n')) {
    absl::StrAppend(&text, runtime::Printable(line), "\n");
  }
  std::cerr << text;
}

absl::Status Print(std::string_view text) {
  if (std::cout << text << std::flush) return absl::OkStatus();
  return absl::UnavailableError("cannot write to the standard output");
}

void PrintWarning(std::string_view message) {
  std::cerr << "warning: " + runtime::Printable(message) + "\n";
}

void LetFirstProcessSpeak() {
  if (runtime::FindLaunch().value_or(runtime::Launch{}).process == 0) return;
  std::this_thread::sleep_for(std::chrono::seconds(3));
}

}  // namespace lockstep::cli
