// `lockstep` without the compiler: all that a training machine needs.

#include "tools/cli/commands.h"

int main(int argc, char** argv) {
  return lockstep::cli::Main(argc, argv, [](CLI::App& app) {
    return std::vector{lockstep::cli::AddRunCommand(app), lockstep::cli::AddInspectCommand(app, {}),
                       lockstep::cli::AddDevicesCommand(app)};
  });
}
