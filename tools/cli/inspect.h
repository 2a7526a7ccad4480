// `lockstep inspect`: a plan described for people. It runs none of the plan's code.

#ifndef TOOLS_CLI_INSPECT_H_
#define TOOLS_CLI_INSPECT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/plan/plan_generated.h"
#include "tools/cli/forecast.h"

namespace lockstep::cli {

// `sizes` are the first device's, if the forecast lacks none.
std::string Inspect(const plan::Program& program, const Forecast& forecast,
                    const std::optional<runtime::Sizes>& sizes);

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_INSPECT_H_
