// The last section of `lockstep inspect`: each device's peak memory at the given sizes, or which
// sizes are still needed to tell.

#ifndef TOOLS_CLI_INSPECT_MEMORY_H_
#define TOOLS_CLI_INSPECT_MEMORY_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/executor/sizes.h"
#include "runtime/plan/plan_generated.h"
#include "tools/cli/inspect.h"

namespace lockstep::cli {

struct MemoryReport {
  std::string text;
  std::optional<runtime::Sizes> sizes;  // of the first device, if all were given
};

absl::StatusOr<MemoryReport> DescribeMemory(const plan::Program& program,
                                            const InspectOptions& options);

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_INSPECT_MEMORY_H_
