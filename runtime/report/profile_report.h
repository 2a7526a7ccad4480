// What `run --profile` writes.

#ifndef RUNTIME_REPORT_PROFILE_REPORT_H_
#define RUNTIME_REPORT_PROFILE_REPORT_H_

#include <filesystem>
#include <string>
#include <vector>
#include "runtime/session/session.h"

namespace lockstep::runtime {

// The first rank's time a step, by kind of command, by module and by kernel.
std::string ProfileTables(const Session& session);

// The last steps of this process's ranks, in the JSON trace format that Perfetto opens.
std::string ProfileTrace(const Session& session);

// What one command took in the mean step.
struct ProfileRow {
  const plan::Command* command;
  std::string name;
  double seconds = 0, operations = 0, bytes = 0;
};

// The first device's commands in such a trace, which must be of this program.
absl::StatusOr<std::vector<ProfileRow>> ReadTrace(const plan::Program& program,
                                                  const std::filesystem::path& path);

}  // namespace lockstep::runtime

#endif  // RUNTIME_REPORT_PROFILE_REPORT_H_
