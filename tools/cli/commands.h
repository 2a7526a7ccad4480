// The frame of the `lockstep` command, and the subcommands that need only the runtime.

#ifndef TOOLS_CLI_COMMANDS_H_
#define TOOLS_CLI_COMMANDS_H_

#include <filesystem>
#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/plan/plan_file.h"
#include "runtime/report/forecast.h"
#include "tools/cli/inspector.h"

namespace CLI {
class App;
}  // namespace CLI

namespace lockstep::cli {

// A subcommand, and what to do once its options are parsed.
struct Command {
  CLI::App* app;
  std::function<absl::Status()> action;
};

Command AddRunCommand(CLI::App& app);
Command AddInspectCommand(CLI::App& app, Inspector inspector);
Command AddDevicesCommand(CLI::App& app);

// Options that `compile` has too.
void AddForecastOptions(CLI::App& app, runtime::ForecastOptions& options);
void AddMemoryLimit(CLI::App& app, std::optional<int64_t>& limit, const std::string& help);

// Runs the chosen command, and returns the exit status: 0, 1 if it failed, or 2 for a mistake in
// the command line. A failure prints "error: <message>", unless its message is empty.
int Main(int argc, char** argv, const std::function<std::vector<Command>(CLI::App&)>& add_commands);

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_COMMANDS_H_
