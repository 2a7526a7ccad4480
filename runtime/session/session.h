// A plan loaded on its devices: what a command or a language binding drives, one step at a time.
//
// Every rank holds the same states, or its run of those that are sharded. A step that fails before
// its Commit leaves them as they were, and the session can take another batch. One thread at a time
// may use a session.
//
// In a job, every process has a session and takes the same steps, on the thread that may use the
// job. There a failed step is the last: the caller must leave the job, or the others will wait.

#ifndef RUNTIME_SESSION_SESSION_H_
#define RUNTIME_SESSION_SESSION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/executor/batch.h"
#include "runtime/executor/profile.h"
#include "runtime/io/tensor.h"
#include "runtime/job/job.h"
#include "runtime/memory/bin_allocator.h"
#include "runtime/plan/access.h"
#include "runtime/plan/plan_file.h"
#include "runtime/session/layout.h"
#include "runtime/session/memory_guard.h"

namespace lockstep::runtime {

class RankThreads;

struct SessionOptions {
  Layout layout;
  int64_t seed = 0;
  std::optional<int64_t> memory_limit;  // bytes on each device
  Job* job = nullptr;                   // the one that made the layout, if any
  Seconds timeout{600};                 // for a collective among GPUs
  // An evaluation plan that shares the weights and the allocators. It must outlive the session.
  const Plan* evaluation = nullptr;
  bool profile = false;  // of the main plan
};

enum class Role : uint8_t { kMain, kEvaluation };

struct StepOptions {
  // The tensors are only these rows, which this process's ranks divide.
  std::optional<BatchPart> part;
  // The batch of the next step in the same role, if it is known; a GPU receives it during this one.
  // It must stay as it is until that step has returned.
  const TensorMap* next = nullptr;
  Role role = Role::kMain;
};

class Session {
 public:
  // The plan and the job must outlive the session.
  static absl::StatusOr<std::unique_ptr<Session>> Create(const Plan& plan, SessionOptions options);
  ~Session();

  [[nodiscard]] const plan::Program& program(Role role = Role::kMain) const {
    return *plans_[static_cast<size_t>(role)].program;
  }
  [[nodiscard]] const Layout& layout() const { return layout_; }

  // Checks the batch, gives each rank its rows, and runs the program. Under a memory limit, a batch
  // that cannot fit is refused first.
  absl::Status Step(const TensorMap& batch, const StepOptions& options = {});

  // The rows of the last batch, in the whole job.
  [[nodiscard]] int64_t rows() const;

  // An output of the last step, which must have succeeded: as much as this process holds.
  absl::StatusOr<Tensor> ReadOutput(const plan::Output& output);

  // How many steps the states have been trained for, as they themselves count.
  absl::StatusOr<int64_t> CountSteps();

  // False for good once a step has failed part of the way through its update.
  [[nodiscard]] bool states_intact() const { return states_intact_; }

  // The bytes of a state that a process of the job holds, among its ranks.
  [[nodiscard]] Shard HeldBy(int process, const plan::State& state) const;

  // Each copies a part of a state that starts `offset` bytes into the whole. Reading needs this
  // process to hold it. Writing sets it on each of this process's ranks that holds any of it.
  absl::Status ReadState(const plan::State& state, int64_t offset, std::span<std::byte> bytes);
  absl::Status WriteState(const plan::State& state, int64_t offset,
                          std::span<const std::byte> bytes);

  [[nodiscard]] const MemoryStats& memory(int rank) const;
  // Only if the options asked for one.
  [[nodiscard]] const Profile& profile(int rank) const;

 private:
  struct Rank;
  struct Loaded {
    const plan::Program* program;
    std::unique_ptr<BoundBatch> batch, next;
  };

  Session(const Plan& plan, const SessionOptions& options);
  absl::Status OpenRanks(const SessionOptions& options);
  absl::Status SetInitialValues(const Plan& plan, Role role, int64_t seed);
  absl::Status Write(Role role, const plan::State& state, int64_t offset,
                     std::span<const std::byte> bytes);
  absl::StatusOr<std::vector<RowRange>> Divide(int64_t rows,
                                               const std::optional<BatchPart>& part) const;
  absl::Status CheckFits(const StepOptions& options);

  const Layout layout_;
  std::vector<Loaded> plans_;  // by role
  std::vector<Rank> ranks_;
  std::unique_ptr<CommunicatorGroup> group_;  // ends before the ranks' devices and memory do
  std::unique_ptr<RankThreads> threads_;
  std::optional<MemoryGuard> guard_;
  Role last_ = Role::kMain;
  bool has_outputs_ = false;
  bool states_intact_ = true;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_SESSION_H_
