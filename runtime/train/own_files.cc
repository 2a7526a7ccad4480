#include "runtime/train/own_files.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <ranges>

#include "absl/strings/match.h"
#include "nlohmann/json.hpp"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {
namespace {

// How a line starts, for the last one, which a kill may have cut too short to be parsed.
constexpr std::string_view kLineStart = R"({"step":)";

// Text that is not JSON gives a value that has no keys.
nlohmann::json Parse(std::string_view text) {
  return nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
}

std::optional<int64_t> StepOf(Log log, std::string_view line) {
  if (!line.starts_with(kLineStart)) return std::nullopt;
  const nlohmann::json record = Parse(line);
  const bool timed = record.contains("seconds") && record.contains("epoch");
  if (!record.contains("rows") || (log == Log::kMetrics && !timed) ||
      !record["step"].is_number_integer())
    return std::nullopt;
  return record["step"].get<int64_t>();
}

}  // namespace

std::optional<LogExtent> ScanLog(Log log, std::string_view text, int64_t last) {
  // A power cut leaves zeros for the blocks that had not reached the disk.
  if (text.find_first_not_of('\0') == std::string_view::npos) return LogExtent();
  if (text.starts_with(kLineStart)) text = text.substr(0, text.find('\0'));
  LogExtent extent;
  bool kept = true;
  size_t start = 0;
  for (size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n', start)) {
    const std::optional<int64_t> step = StepOf(log, text.substr(start, end - start));
    if (!step) return std::nullopt;
    start = end + 1;
    kept = kept && *step <= last;
    if (kept) extent = {static_cast<int64_t>(start), *step};
  }
  const std::string_view rest = text.substr(start);
  if (rest.empty() || (start > 0 && kLineStart.starts_with(rest.substr(0, kLineStart.size()))))
    return extent;
  return std::nullopt;
}

bool IsWeightsFile(std::string_view contents, const Manifest& manifest) {
  uint64_t length = 0;
  if (contents.size() < sizeof(length)) return false;
  std::memcpy(&length, contents.data(), sizeof(length));
  const nlohmann::json header = Parse(contents.substr(sizeof(length), length));
  if (!header.is_object() ||
      header.value("__metadata__", nlohmann::json()) != nlohmann::json{{"format", "pt"}})
    return false;

  std::vector<SavedState> weights = manifest.states;
  std::erase_if(weights, [](const SavedState& state) {
    return state.kind != plan::StateKind::Parameter && state.kind != plan::StateKind::Buffer;
  });
  std::ranges::stable_sort(weights, std::greater(),
                           [](const SavedState& state) { return ByteWidth(state.dtype); });
  const nlohmann::json::json_pointer start("/data_offsets/0");
  std::vector<nlohmann::json> in_order;
  std::map<plan::DType, std::map<std::string, nlohmann::json>> by_name;
  for (const SavedState& weight : weights) {
    for (const std::string& name : weight.names) {
      const auto entry = header.find(name);
      if (entry == header.end() || !entry->contains(start)) return false;
      by_name[weight.dtype][name] = in_order.emplace_back(entry->at(start));
    }
  }
  // Other writers order each type's tensors by name. A run has the order of its plan, which may
  // have had another mesh or ZeRO stage than the checkpoint's.
  const bool alphabetical = std::ranges::all_of(
      std::views::values(by_name),
      [](const auto& starts) { return std::ranges::is_sorted(std::views::values(starts)); });
  return header.size() == in_order.size() + 1 &&
         (std::ranges::is_sorted(in_order) || !alphabetical);
}

bool IsProfile(std::string_view contents) {
  return contents.starts_with("A step on ") && absl::StrContains(contents, "\n\nBy kind\n");
}

bool IsTrace(std::string_view contents) {
  return Parse(contents).contains(nlohmann::json::json_pointer("/otherData/steps"));
}

}  // namespace lockstep::runtime
