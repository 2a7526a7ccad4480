#include "runtime/distributed/job/differences.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep::runtime {
namespace {

constexpr size_t kMaxListed = 8;

}  // namespace

std::string NameProcesses(std::span<const int> processes) {
  if (processes.size() == 1) return absl::StrCat("process ", processes[0]);
  const size_t listed = std::min(kMaxListed, processes.size() - 1);
  const size_t rest = processes.size() - listed;
  return absl::StrCat("processes ", absl::StrJoin(processes.first(listed), ", "), " and ",
                      rest == 1 ? absl::StrCat(processes.back()) : absl::StrCat(rest, " more"));
}

std::string DescribeDifferences(const std::map<int, std::string>& values) {
  std::vector<std::string_view> distinct;
  std::map<std::string_view, std::vector<int>> holders;
  for (const auto& [process, value] : values) {
    if (!holders.contains(value)) distinct.emplace_back(value);
    holders[value].push_back(process);
  }
  if (distinct.size() < 2) return "";
  std::string text;
  for (const std::string_view value :
       std::span(distinct).first(std::min(kMaxListed, distinct.size()))) {
    absl::StrAppend(&text, text.empty() ? "" : "; ", value, " on ", NameProcesses(holders[value]));
  }
  return distinct.size() > kMaxListed ? text + "; and so on" : text;
}

}  // namespace lockstep::runtime
