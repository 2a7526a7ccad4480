// `lockstep compile`: joins the compiler to the runtime's files.

#ifndef COMPILER_DRIVER_COMPILE_H_
#define COMPILER_DRIVER_COMPILE_H_

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "runtime/report/forecast.h"

namespace lockstep::driver {

// What joins the devices. Speeds are the bytes that one device sends in a second.
struct Network {
  int64_t nodeDevices = 8;
  int64_t nodeLink = 300'000'000'000;
  int64_t networkLink = 25'000'000'000;
};

struct CompileOptions {
  std::filesystem::path model;  // an archive, a dump or a plan
  std::filesystem::path output;
  std::filesystem::path config;   // optional
  std::filesystem::path dumpDir;  // optional
  // Recipe keys and values. They override `config`, which overrides the model's own recipe.
  std::vector<std::pair<std::string, std::string>> settings;
  std::filesystem::path like;  // optional: a plan whose mesh and division of states this one takes
  bool noWeights = false;
  // The model and `config` are not the user's files, so no message names them.
  bool anonymousFiles = false;
  std::optional<int64_t> memoryLimit;
  runtime::ForecastOptions forecast;  // at which that limit must hold, and a mesh is chosen
  Network network;
};

// The compiler's diagnostics go to stderr; after them, the status has no message of its own.
absl::Status Compile(const CompileOptions& options);

}  // namespace lockstep::driver

#endif  // COMPILER_DRIVER_COMPILE_H_
