// What `run --profile` writes.

#ifndef RUNTIME_REPORT_PROFILE_REPORT_H_
#define RUNTIME_REPORT_PROFILE_REPORT_H_

#include <filesystem>
#include <span>
#include <string>
#include <vector>
#include "runtime/session/session.h"

namespace lockstep::runtime {

// Each stage is represented by its first rank, which may be in any process. So every process of a
// job describes its own, and the first puts those together.

// The time a step, by kind of command, by module and by kernel, of each stage whose first rank is
// in this process.
std::string ProfileTables(const Session& session);

// The last steps of those ranks, and in the first process of all its ranks.
std::string ProfileEvents(const Session& session);

// Those of all the processes, in the JSON trace format that Perfetto opens.
std::string ProfileTrace(const Session& session, std::span<const std::string> events);

// What one command took in the mean step.
struct ProfileRow {
  const plan::Command* command;
  std::string name;
  double seconds = 0, operations = 0, bytes = 0;
};

// The commands of each stage's first rank in such a trace, which must be of this program.
absl::StatusOr<std::vector<ProfileRow>> ReadTrace(const plan::Program& program,
                                                  const std::filesystem::path& path);

}  // namespace lockstep::runtime

#endif  // RUNTIME_REPORT_PROFILE_REPORT_H_
