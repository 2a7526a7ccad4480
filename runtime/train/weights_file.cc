#include "runtime/train/weights_file.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/checkpoint/rescue.h"
#include "runtime/checkpoint/states.h"
#include "runtime/session/weights.h"

namespace lockstep::runtime {

namespace fs = std::filesystem;

bool HoldsAllWeights(const Session& session) {
  const auto& states = *session.program().states();
  return session.assignment().ranks_by_process().size() <= 1 ||
         std::none_of(states.begin(), states.end(), [](const plan::State* state) {
           return IsDivided(*state) && IsWeight(*state);
         });
}

WrittenWeights WriteWeightsFile(Session& session, const CheckpointManager& checkpoints,
                                const ResultsFolder& folder, std::string_view name) {
  const auto write = [&](const fs::path& path) {
    return CatchExceptions([&]() -> absl::Status {
      if (HoldsAllWeights(session)) return SaveWeights(session, path);
      LOCKSTEP_ASSIGN_OR_RETURN(const auto checkpoint, Checkpoint::Open(checkpoints.newest().path));
      return ExportWeights(session.program(), checkpoint, path);
    });
  };
  absl::Status failure = folder.CheckWritable(name);
  if (failure.ok()) failure = write(folder.PathOf(name));
  if (failure.ok()) return {folder.PathOf(name)};
  for (const fs::path& rescue : checkpoints.rescue_folders()) {
    if (!MakeRescueFolder(rescue).ok()) continue;
    if (write(rescue / name).ok()) return {rescue / name, failure};
    std::error_code ignored;
    fs::remove(rescue, ignored);  // only if it is empty
  }
  return {{}, failure};
}

}  // namespace lockstep::runtime
