// `lockstep inspect --json` and `--html`. docs/inspect.md lists the keys; they are only ever added
// to.

#ifndef TOOLS_CLI_REPORT_H_
#define TOOLS_CLI_REPORT_H_

#include <optional>
#include <span>
#include <string>
#include "tools/cli/explanation.h"
#include "tools/cli/forecast.h"
#include "tools/cli/profile_report.h"

namespace lockstep::cli {

struct ReportSources {
  const plan::Program& program;
  const Forecast& forecast;
  const std::optional<runtime::Sizes>& sizes;
  const Explanation& explanation;
  std::span<const ProfileRow> profile;
};

std::string ReportJson(const ReportSources& sources);

// One page, which draws that JSON and loads nothing else.
std::string ReportPage(const ReportSources& sources, std::string_view title);

// Whether this or an earlier release wrote that report.
bool IsReportJson(std::string_view contents);
bool IsReportPage(std::string_view contents);

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_REPORT_H_
