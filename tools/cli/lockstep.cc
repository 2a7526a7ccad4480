// The `lockstep` command. It trains by itself, and so without loading LLVM. For everything else it
// becomes lockstep-compiler, which lies beside it.

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <string_view>

#include "runtime/base/messages.h"
#include "tools/cli/commands.h"

int main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "run") {
    return lockstep::cli::Main(
        argc, argv, [](CLI::App& app) { return std::vector{lockstep::cli::AddRunCommand(app)}; });
  }

  std::error_code ignored;
  const std::filesystem::path compiler = std::filesystem::read_symlink("/proc/self/exe", ignored)
                                             .replace_filename("lockstep-compiler");
  execv(compiler.c_str(), argv);
  const std::string cause = std::strerror(errno);
  lockstep::runtime::PrintError("cannot start " + compiler.string() + ": " + cause +
                                "; it must stay in one folder with `lockstep`");
  return 1;
}
