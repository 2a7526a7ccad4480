// Writes a run's weights in its folder, or failing that in a rescue folder.

#ifndef TOOLS_CLI_WEIGHTS_FILE_H_
#define TOOLS_CLI_WEIGHTS_FILE_H_

#include <filesystem>
#include <string_view>

#include "tools/cli/checkpointer.h"

namespace lockstep::cli {

// Whether each process has all the weights, and not only shards of them.
bool HoldsAllWeights(const runtime::Session& session);

struct WrittenWeights {
  std::filesystem::path path;  // empty if no place took them
  absl::Status failure;        // why they are not in the run's folder
};

// For the first process. Unless it holds all the weights, they come from the newest checkpoint.
WrittenWeights WriteWeightsFile(runtime::Session& session, const Checkpointer& checkpointer,
                                const ResultsFolder& folder, std::string_view name);

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_WEIGHTS_FILE_H_
