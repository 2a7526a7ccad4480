#include "runtime/executor/faults.h"

#include "absl/strings/str_cat.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime {

FaultTable::FaultTable(const plan::Program& program, CommandRange commands) {
  for (uint32_t at = commands.first; at < commands.end; ++at) {
    const plan::Launch* launch = program.commands()->Get(at)->action_as_Launch();
    if (launch == nullptr) continue;
    for (const uint32_t check : SpanOf(launch->checks())) {
      checks_.push_back(program.checks()->Get(check));
    }
  }
  words_.resize(kWordsACheck * checks_.size());
}

absl::Status FaultTable::FirstFault(const Sizes& sizes) const {
  for (size_t i = 0; i < checks_.size(); ++i) {
    if (words_[kWordsACheck * i] == 0) continue;
    const plan::Check& check = *checks_[i];
    const std::vector<std::string> inputs = TextsOf(check.inputs());
    const std::string origin =
        inputs.empty() ? ""
                       : (inputs.size() == 1 ? "from input " : "from inputs ") + QuotedList(inputs);
    if (!TextOf(check.message()).empty()) {
      return absl::OutOfRangeError(AtSource(check.source(), TextOf(check.message())));
    }
    return absl::OutOfRangeError(AtSource(
        check.source(),
        absl::StrCat(TextOf(check.what()), " ", words_[kWordsACheck * i + 1], " is out of range [",
                     sizes[check.lower()], ", ", sizes[check.upper()], ")"),
        origin));
  }
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
