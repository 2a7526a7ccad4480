// A checkpoint at a path that the user chose. Every process of the job makes the same call.

#ifndef RUNTIME_CHECKPOINT_SINGLE_H_
#define RUNTIME_CHECKPOINT_SINGLE_H_

#include <filesystem>
#include "absl/status/status.h"
#include "runtime/session/session.h"

namespace lockstep::runtime {

// Replaces an earlier checkpoint at `path` only once the new one is on the disk, and never anything
// else. If the write fails, it tries the rescue folders, and the error says which one took it.
absl::Status SaveCheckpoint(Session& session, PlanId id, Job& job,
                            const std::filesystem::path& path);

}  // namespace lockstep::runtime

#endif  // RUNTIME_CHECKPOINT_SINGLE_H_
