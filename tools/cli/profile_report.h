// What `run --profile` writes.

#ifndef TOOLS_CLI_PROFILE_REPORT_H_
#define TOOLS_CLI_PROFILE_REPORT_H_

#include <string>
#include "runtime/session/session.h"

namespace lockstep::cli {

// The first rank's time a step, by kind of command, by module and by kernel.
std::string ProfileTables(const runtime::Session& session);

// The last steps of this process's ranks, in the JSON trace format that Perfetto opens.
std::string ProfileTrace(const runtime::Session& session);

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_PROFILE_REPORT_H_
