#include "tools/cli/own_files.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "runtime/base/text.h"
#include "runtime/plan/dtype.h"

namespace lockstep::cli {
namespace {

constexpr std::string_view kLineStart = R"({"step": )";

// Consumes `key` and the value after it.
bool ConsumeField(std::string_view& line, std::string_view key) {
  if (!absl::ConsumePrefix(&line, key)) return false;
  line.remove_prefix(std::min(line.find_first_of(",}"), line.size()));
  return true;
}

std::optional<int64_t> StepOf(Log log, std::string_view line) {
  int64_t step = 0;
  if (!absl::ConsumePrefix(&line, kLineStart)) return std::nullopt;
  const auto [end, error] = std::from_chars(line.begin(), line.end(), step);
  if (error != std::errc()) return std::nullopt;
  line.remove_prefix(end - line.begin());
  if (log == Log::kMetrics) {
    ConsumeField(line, R"(, "loss": )");
    if (!ConsumeField(line, R"(, "seconds": )") || !ConsumeField(line, R"(, "epoch": )"))
      return std::nullopt;
  }
  if (!ConsumeField(line, R"(, "rows": )") || !line.ends_with('}')) return std::nullopt;
  return step;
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

bool IsWeightsFile(std::string_view contents, const runtime::Manifest& manifest) {
  contents.remove_prefix(std::min(sizeof(uint64_t), contents.size()));
  if (!absl::ConsumePrefix(&contents, R"({"__metadata__":{"format":"pt"})")) return false;
  std::vector<runtime::SavedState> weights = manifest.states;
  std::erase_if(weights, [](const runtime::SavedState& state) {
    return state.kind != plan::StateKind::Parameter && state.kind != plan::StateKind::Buffer;
  });
  // Other writers order tensors by name.
  std::ranges::stable_sort(weights, std::greater(), [](const runtime::SavedState& state) {
    return runtime::ByteWidth(state.dtype);
  });
  for (const runtime::SavedState& weight : weights) {
    for (const std::string& name : weight.names) {
      if (!absl::ConsumePrefix(&contents, "," + runtime::JsonString(name) + ":{")) return false;
      contents.remove_prefix(std::min(contents.find('}') + 1, contents.size()));
    }
  }
  return contents.starts_with('}');
}

bool IsProfile(std::string_view contents) {
  return contents.starts_with("A step on ") && absl::StrContains(contents, "\n\nBy kind\n");
}

bool IsTrace(std::string_view contents) {
  return contents.starts_with(R"({"otherData": {"steps": )");
}

}  // namespace lockstep::cli
