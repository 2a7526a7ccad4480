// A session's states, to and from a checkpoint. It holds what training has changed: all but the
// constants that no step writes, and the hyperparameters that nobody has set by hand.

#ifndef RUNTIME_CHECKPOINT_STATES_H_
#define RUNTIME_CHECKPOINT_STATES_H_

#include <set>
#include <string>

#include "runtime/checkpoint/format.h"
#include "runtime/session/session.h"

namespace lockstep::runtime {

// How a checkpoint differs from the states of one plan.
struct Amendments {
  std::set<std::string> omitted;  // by their first names
  TensorMap added;                // whole, as states of the optimiser
};

// Without divided states, the first process holds everything and writes every part.
bool NeedsAllProcesses(const plan::Program& program);

// How many parts the session's checkpoints have, and writing those that fall to this process.
int CountParts(const Session& session, PlanId id = kMainPlan);
absl::Status WriteOwnParts(Session& session, const std::filesystem::path& folder, Manifest manifest,
                           PlanId id = kMainPlan, const Amendments& amendments = {});

// Every process of the job calls this, and checks a share of the parts.
absl::StatusOr<Checkpoint> OpenVerified(Job& job, const std::filesystem::path& path);

// Sets the states, or on an error in the checkpoint's list of them none. Returns remarks on what a
// changed recipe starts afresh, or has no use for. States with an `ignored` name, in the plan or
// in the checkpoint, are the caller's concern.
absl::StatusOr<std::vector<std::string>> Restore(Session& session, const Checkpoint& checkpoint,
                                                 PlanId id = kMainPlan,
                                                 const std::set<std::string>& ignored = {});

// The whole of the manifest's state number `place`.
absl::StatusOr<Tensor> ReadSaved(const Checkpoint& checkpoint, size_t place);

// Whether the recipe's `ema` has the program keep averages of its weights.
bool KeepsAverages(const plan::Program& program);

// Writes the checkpoint's weights as the program's state_dict. With `averaged`, a weight's average
// takes its place if it has one.
absl::Status ExportWeights(const plan::Program& program, const Checkpoint& checkpoint,
                           const std::filesystem::path& path, bool averaged = false);

}  // namespace lockstep::runtime

#endif  // RUNTIME_CHECKPOINT_STATES_H_
