// What `run --profile` writes.

#ifndef TOOLS_CLI_PROFILE_REPORT_H_
#define TOOLS_CLI_PROFILE_REPORT_H_

#include <filesystem>
#include <string>
#include <vector>
#include "runtime/session/session.h"

namespace lockstep::cli {

// The first rank's time a step, by kind of command, by module and by kernel.
std::string ProfileTables(const runtime::Session& session);

// The last steps of this process's ranks, in the JSON trace format that Perfetto opens.
std::string ProfileTrace(const runtime::Session& session);

// What one command took in the mean step.
struct ProfileRow {
  const plan::Command* command;
  std::string name;
  double seconds = 0, operations = 0, bytes = 0;
};

// The first device's commands in such a trace, which must be of this program.
absl::StatusOr<std::vector<ProfileRow>> ReadTrace(const plan::Program& program,
                                                  const std::filesystem::path& path);

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_PROFILE_REPORT_H_
