#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "runtime/base/json.h"
#include "runtime/base/text.h"
#include "runtime/report/report.h"

namespace lockstep::runtime {
namespace {

constexpr std::string_view kSkeleton =
#include "runtime/report/skeleton.inc"
    ;
constexpr std::string_view kStyle =
#include "runtime/report/style.inc"
    ;
constexpr std::string_view kScript =
#include "runtime/report/script.inc"
    ;

// Users' names reach the page only in these blocks, which no text in them can end.
std::string DataBlock(std::string_view id, std::string_view json) {
  return absl::StrCat(R"(<script type="application/json" id=")", id, R"(">)",
                      absl::StrReplaceAll(json, {{"<", "\\u003c"}}), "</script>\n");
}

}  // namespace

std::string ReportPage(const ReportSources& sources, std::string_view title) {
  OrderedJson stages = OrderedJson::array();
  for (const auto& [name, text] : sources.explanation.stages)
    stages.push_back({{"name", name}, {"text", absl::Base64Escape(text)}});
  return absl::StrCat(
      kSkeleton, "<style>\n", kStyle, "</style>\n", DataBlock("title-data", JsonText(title)),
      DataBlock("report-data", ReportJson(sources)), DataBlock("stage-data", JsonText(stages)),
      "<script>\n", kScript, "</script>\n");
}

bool IsReportPage(std::string_view contents) {
  return contents.starts_with("<!doctype html>") && contents.ends_with("</script>\n") &&
         absl::StrContains(contents, "<title>Lockstep</title>") &&
         absl::StrContains(contents, R"(<script type="application/json" id="report-data">)");
}

}  // namespace lockstep::runtime
