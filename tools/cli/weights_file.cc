#include "tools/cli/weights_file.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/checkpoint/rescue.h"
#include "runtime/checkpoint/states.h"
#include "runtime/session/weights.h"

namespace lockstep::cli {

namespace fs = std::filesystem;

bool HoldsAllWeights(const runtime::Session& session) {
  const auto& states = *session.program().states();
  return session.layout().ranks_by_process().size() <= 1 ||
         std::none_of(states.begin(), states.end(), [](const plan::State* state) {
           return state->sharded() && runtime::IsWeight(*state);
         });
}

WrittenWeights WriteWeightsFile(runtime::Session& session, const Checkpointer& checkpointer,
                                const ResultsFolder& folder, std::string_view name) {
  const auto write = [&](const fs::path& path) {
    return runtime::CatchExceptions([&]() -> absl::Status {
      if (HoldsAllWeights(session)) return runtime::SaveWeights(session, path);
      LOCKSTEP_ASSIGN_OR_RETURN(const auto checkpoint,
                                runtime::Checkpoint::Open(checkpointer.saved_path()));
      return runtime::ExportWeights(session.program(), checkpoint, path);
    });
  };
  absl::Status failure = folder.CheckWritable(name);
  if (failure.ok()) failure = write(folder.PathOf(name));
  if (failure.ok()) return {folder.PathOf(name)};
  for (const fs::path& rescue : checkpointer.rescue_folders()) {
    if (!runtime::MakeRescueFolder(rescue).ok()) continue;
    if (write(rescue / name).ok()) return {rescue / name, failure};
    std::error_code ignored;
    fs::remove(rescue, ignored);  // only if it is empty
  }
  return {{}, failure};
}

}  // namespace lockstep::cli
