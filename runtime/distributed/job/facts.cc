#include "runtime/distributed/job/facts.h"

#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/distributed/job/differences.h"

namespace lockstep::runtime {

absl::Status Agree(Job& job, const absl::Status& own) {
  LOCKSTEP_ASSIGN_OR_RETURN(
      const auto all,
      job.Share(absl::StrCat(std::string(1, static_cast<char>(own.code())), own.message())));
  for (const std::string& word : all) {
    if (word[0] != 0) return {static_cast<absl::StatusCode>(word[0]), word.substr(1)};
  }
  return absl::OkStatus();
}

absl::Status RequireSame(Job& job, const std::vector<Fact>& facts) {
  std::string own;
  for (const Fact& fact : facts) absl::StrAppend(&own, Printable(fact.value), "\n");
  LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> all, job.Share(own));

  std::vector<std::map<int, std::string>> values(facts.size());
  for (int process = 0; process < job.processes(); ++process) {
    std::vector<std::string> lines = absl::StrSplit(all[process], '\n');
    lines.resize(facts.size());
    for (size_t i = 0; i < facts.size(); ++i) values[i][process] = std::move(lines[i]);
  }
  std::string complaint;
  for (size_t i = 0; i < facts.size(); ++i) {
    if (const std::string differences = DescribeDifferences(values[i]); !differences.empty()) {
      absl::StrAppend(&complaint,
                      complaint.empty() ? "the processes disagree about " : "\nnote: also about ",
                      facts[i].name, ": ", differences);
    }
  }
  return complaint.empty() ? absl::OkStatus() : Invalid(complaint);
}

}  // namespace lockstep::runtime
