// Plans loaded on their devices: what a command or a language binding drives, one step at a time.
// Plans after the first share its allocators, and may alias the states of earlier ones.
//
// Every rank holds the same states, or its share of those that are divided. A step that fails
// before its Commit leaves them as they were, and the session can take another batch. One thread at
// a time may use a session.
//
// In a job, every process has a session and takes the same steps, on the thread that may use the
// job. There a failed step is the last: the caller must leave the job, or the others will wait.

#ifndef RUNTIME_SESSION_SESSION_H_
#define RUNTIME_SESSION_SESSION_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/distributed/job/job.h"
#include "runtime/executor/batch.h"
#include "runtime/executor/executor.h"
#include "runtime/executor/profile.h"
#include "runtime/io/tensor.h"
#include "runtime/memory/bin_allocator.h"
#include "runtime/plan/access.h"
#include "runtime/plan/plan_file.h"
#include "runtime/session/device_assignment.h"
#include "runtime/session/held_share.h"
#include "runtime/session/memory_guard.h"

namespace lockstep::runtime {

class RankThreads;

// For states that are not divided, memory on the first rank's device that belongs to the caller and
// already holds their values. It must outlive the session. The caller writes the other ranks'
// copies.
using LentMemory = std::map<const plan::State*, std::byte*>;

struct SessionOptions {
  DeviceAssignment assignment;
  int64_t seed = 0;
  std::optional<int64_t> memory_limit;  // bytes on each device
  Job* job = nullptr;                   // the one that made the assignment, if any
  Seconds timeout = kDefaultTimeout;    // for a collective among GPUs

  // Of the main plan.
  bool profile = false;
  LentMemory lent;
};

// A session's plans are numbered in the order in which they came.
using PlanId = size_t;
inline constexpr PlanId kMainPlan = 0;

// For states of a new plan, the states of earlier ones whose memory they use.
using StateAliases = std::map<const plan::State*, const plan::State*>;

// By name: each weight of `later`, and each non-persistent buffer or tensor attribute that the
// steps of `owner` write. It keeps its other constants.
absl::StatusOr<StateAliases> AliasesByName(const plan::Program& later, const plan::Program& owner);

// Where a batch lies among several that together make one update.
struct UnionPlace {
  int64_t first_row = 0;
  int64_t total_rows = 0;
};

struct StepOptions {
  // The tensors are only these rows, which the replicas of this process's pool divide.
  std::optional<BatchPart> part;
  std::optional<UnionPlace> within;
  // The batch of the next step, if it is known; a GPU receives it during this one. With `part`, it
  // is this process's rows.
  const TensorMap* next = nullptr;
  // This batch was the step before's `next`, and has stayed as it was.
  bool announced = false;
  PlanId plan = kMainPlan;
  // Once it is set, a step that has changed nothing yet fails with kCancelled.
  const std::atomic<bool>* interrupt = nullptr;
  // For tensors that another program could change. Each rank calls it once it has copied its rows,
  // and an error fails the step.
  std::function<absl::Status()> check_copy;
};

class Session {
 public:
  // The plan and the job must outlive the session.
  static absl::StatusOr<std::unique_ptr<Session>> Create(const Plan& plan, SessionOptions options);
  ~Session();

  // The plan must outlive the session, even if this fails. The session then stays as it was.
  absl::StatusOr<PlanId> Add(const Plan& plan, const StateAliases& aliases, int64_t seed,
                             const LentMemory& lent = {});

  // Has a state whose memory was lent, and all its aliases, use other such memory from now on.
  absl::Status MoveState(const plan::State& state, std::byte* memory);

  [[nodiscard]] const plan::Program& program(PlanId id = kMainPlan) const {
    return *plans_[id].program;
  }
  [[nodiscard]] const DeviceAssignment& assignment() const { return assignment_; }

  // Checks the batch, gives each rank its rows, and runs the program. Under a memory limit, a batch
  // that cannot fit is refused first.
  absl::Status Step(const TensorMap& batch, const StepOptions& options = {});

  // If the last step failed at one. Unlike other failures, this one leaves a job able to go on.
  std::optional<BrokenGuard> TakeBrokenGuard() { return std::exchange(broken_guard_, {}); }

  // The rows of the last batch, in the whole job.
  [[nodiscard]] int64_t rows() const;

  // An output of the last step, which must have succeeded. Of one that is split by rows, these are
  // the parts of the replicas whose first ranks are in this process, so perhaps none.
  absl::StatusOr<Tensor> ReadOutput(const plan::Output& output);

  // How many steps the states have been trained for, as they themselves count.
  absl::StatusOr<int64_t> CountSteps(PlanId id = kMainPlan);

  // Fails for good once a step has failed part of the way through its update.
  absl::Status CheckStatesIntact() const;

  // The shares of a state that this process's ranks hold, each once. None is empty.
  [[nodiscard]] std::vector<Share> HeldShares(const plan::State& state) const;

  // Each copies a part of a state: a range of the whole, or consecutive bytes of a rank's share.
  // Reading needs this process to hold it. Writing sets it on each of this process's ranks that
  // holds any of it.
  absl::Status ReadShare(const plan::State& state, const Share& part, std::span<std::byte> bytes);
  absl::Status WriteShare(const plan::State& state, const Share& part,
                          std::span<const std::byte> bytes);

  // The same for the range that starts `offset` bytes into the whole.
  absl::Status ReadState(const plan::State& state, int64_t offset, std::span<std::byte> bytes);
  absl::Status WriteState(const plan::State& state, int64_t offset,
                          std::span<const std::byte> bytes);

  // Sets all that this process holds of a state. `source` is asked for each chunk of it once.
  using ShareSource = absl::FunctionRef<absl::Status(const Share&, std::span<std::byte>)>;
  absl::Status FillState(const plan::State& state, ShareSource source);

  // Gives a state the value that it has in its plan.
  absl::Status ResetState(const plan::State& state);
  // Whether any of those has set it since it was loaded or reset.
  [[nodiscard]] bool WasSetByHand(const plan::State& state) const {
    return set_by_hand_.contains(&state);
  }

  [[nodiscard]] const MemoryStats& memory(int rank) const;
  // Only if the options asked for one.
  [[nodiscard]] const Profile& profile(int rank) const;

 private:
  struct Rank;
  struct Loaded {
    const plan::Program* program;
    std::unique_ptr<BoundBatch> batch, next;
  };

  explicit Session(const SessionOptions& options);
  absl::Status OpenRanks(const SessionOptions& options);
  absl::Status Load(const Plan& plan, const StateAliases& aliases, int64_t seed,
                    const LentMemory& lent);
  absl::Status SetInitialValues(const Plan& plan, const StateAliases& aliases, int64_t seed);
  [[nodiscard]] const Allocation& BufferOf(int rank, const plan::State& state) const;
  [[nodiscard]] HeldShare HeldBy(int rank, const plan::State& state) const;
  [[nodiscard]] std::vector<HeldShare> HoldersOf(const plan::State& state) const;
  absl::Status ZeroState(int rank, const plan::State& state);
  absl::StatusOr<std::vector<RowRange>> BindAndDivide(const TensorMap& batch,
                                                      const StepOptions& options,
                                                      std::optional<BatchPart>& part);
  std::optional<std::vector<RowRange>> BindNext(const StepOptions& options);
  absl::Status CheckFits(PlanId id, const std::optional<BatchPart>& part);

  const DeviceAssignment assignment_;
  std::vector<Loaded> plans_;
  absl::flat_hash_map<const plan::State*, PlanId> owners_;
  absl::flat_hash_map<const plan::State*, std::span<const std::byte>> initial_values_;
  absl::flat_hash_set<const plan::State*> set_by_hand_;
  // The states on lent memory, each with the one that it was lent for.
  absl::flat_hash_map<const plan::State*, const plan::State*> borrowers_;
  int64_t lent_bytes_ = 0;
  std::vector<Rank> ranks_;
  std::unique_ptr<CommunicatorGroup> group_;  // ends before the ranks' devices and memory do
  std::unique_ptr<RankThreads> threads_;
  std::optional<MemoryGuard> guard_;
  PlanId last_ = kMainPlan;
  std::optional<BrokenGuard> broken_guard_;
  bool has_outputs_ = false;
  bool states_intact_ = true;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_SESSION_H_
