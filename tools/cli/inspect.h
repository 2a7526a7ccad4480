// `lockstep inspect`: a plan described for people. It runs none of the plan's code.

#ifndef TOOLS_CLI_INSPECT_H_
#define TOOLS_CLI_INSPECT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::cli {

struct InspectOptions {
  std::vector<std::string> sizes;  // each is NAME=N
  std::optional<int64_t> batch_size;
  std::string devices;  // empty for one that suits the plan
  std::string split;
};

absl::StatusOr<std::string> Inspect(const plan::Program& program, const InspectOptions& options);

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_INSPECT_H_
