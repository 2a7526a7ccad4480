// Writes a run's weights in its folder, or failing that in a rescue folder.

#ifndef RUNTIME_TRAIN_WEIGHTS_FILE_H_
#define RUNTIME_TRAIN_WEIGHTS_FILE_H_

#include <filesystem>
#include <string_view>

#include "runtime/train/checkpoint_manager.h"

namespace lockstep::runtime {

// Whether each process has all the weights, and not only shares of them.
bool HoldsAllWeights(const Session& session);

struct WrittenWeights {
  std::filesystem::path path;  // empty if no place took them
  absl::Status failure;        // why they are not in the run's folder
};

// For the first process. Unless it holds all the weights, they come from the newest checkpoint.
WrittenWeights WriteWeightsFile(Session& session, const CheckpointManager& checkpoints,
                                const ResultsFolder& folder, std::string_view name);

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_WEIGHTS_FILE_H_
