// `lockstep compile`: joins the compiler to the runtime's files.

#ifndef TOOLS_COMPILE_H_
#define TOOLS_COMPILE_H_

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace lockstep::cli {

struct CompileOptions {
  std::filesystem::path model;  // an archive, a dump or a plan
  std::filesystem::path output;
  std::filesystem::path config;   // optional
  std::filesystem::path dumpDir;  // optional
  // Recipe keys and values. They override `config`, which overrides the model's own recipe.
  std::vector<std::pair<std::string, std::string>> settings;
};

// The compiler's diagnostics go to stderr; after them, the status has no message of its own.
absl::Status Compile(const CompileOptions& options);

}  // namespace lockstep::cli

#endif  // TOOLS_COMPILE_H_
