// A session's states, to and from a checkpoint. It holds what training has changed: all but the
// constants that no step writes, and the hyperparameters that nobody has set by hand.

#ifndef RUNTIME_CHECKPOINT_STATES_H_
#define RUNTIME_CHECKPOINT_STATES_H_

#include "runtime/checkpoint/format.h"
#include "runtime/session/session.h"

namespace lockstep::runtime {

// Without sharded states, the first process holds everything and writes every part.
bool NeedsAllProcesses(const plan::Program& program);

// How many parts the session's checkpoints have, and writing those that fall to this process.
int CountParts(const Session& session, PlanId id = kMainPlan);
absl::Status WriteOwnParts(Session& session, const std::filesystem::path& folder, Manifest manifest,
                           PlanId id = kMainPlan);

// Every process of the job calls this, and checks a share of the parts.
absl::StatusOr<Checkpoint> OpenVerified(Job& job, const std::filesystem::path& path);

// Sets the states, or on an error in the checkpoint's list of them none. Returns remarks on what a
// changed recipe starts afresh, or has no use for.
absl::StatusOr<std::vector<std::string>> Restore(Session& session, const Checkpoint& checkpoint,
                                                 PlanId id = kMainPlan);

// Writes the checkpoint's weights as the program's state_dict.
absl::Status ExportWeights(const plan::Program& program, const Checkpoint& checkpoint,
                           const std::filesystem::path& path);

}  // namespace lockstep::runtime

#endif  // RUNTIME_CHECKPOINT_STATES_H_
