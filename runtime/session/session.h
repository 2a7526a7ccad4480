// A plan loaded on its devices: what a command or a language binding drives, one step at a time.
//
// Every rank holds the same states. A step that fails before its Commit leaves them as they were,
// and the session can take another batch. One thread at a time may use a session.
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
#include "runtime/io/tensor.h"
#include "runtime/job/job.h"
#include "runtime/memory/bin_allocator.h"
#include "runtime/plan/plan_file.h"
#include "runtime/session/layout.h"

namespace lockstep::runtime {

class RankThreads;

struct SessionOptions {
  Layout layout;
  int64_t seed = 0;
  std::optional<int64_t> memory_limit;  // bytes on each device
  Job* job = nullptr;                   // the one that made the layout, if any
  Seconds timeout{600};                 // for a collective among GPUs
};

class Session {
 public:
  // The plan and the job must outlive the session.
  static absl::StatusOr<std::unique_ptr<Session>> Create(const Plan& plan, SessionOptions options);
  ~Session();

  [[nodiscard]] const plan::Program& program() const { return program_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }

  // Checks the batch, gives each rank its rows, and runs the program. With `part`, the tensors
  // are only this process's rows, which its ranks divide.
  absl::Status Step(const TensorMap& batch, const std::optional<BatchPart>& part = std::nullopt);

  // The rows of the last batch, in the whole job.
  [[nodiscard]] int64_t rows() const;

  // An output of the last step, which must have succeeded: as much as this process holds.
  absl::StatusOr<Tensor> ReadOutput(const plan::Output& output);

  // False for good once a step has failed part of the way through its update.
  [[nodiscard]] bool states_intact() const { return states_intact_; }

  // Each copies a part of a state that starts `offset` bytes in. Writing sets it on every rank.
  absl::Status ReadState(const plan::State& state, int64_t offset, std::span<std::byte> bytes);
  absl::Status WriteState(const plan::State& state, int64_t offset,
                          std::span<const std::byte> bytes);

  [[nodiscard]] const MemoryStats& memory(int rank) const;

 private:
  struct Rank;

  Session(const plan::Program& program, Layout layout);

  absl::Status OpenRanks(const SessionOptions& options);
  absl::Status SetInitialValue(const Plan& plan, const plan::State& state, int64_t seed);

  const plan::Program& program_;
  const Layout layout_;
  std::vector<Rank> ranks_;
  std::unique_ptr<CommunicatorGroup> group_;  // ends before the ranks' devices and memory do
  std::unique_ptr<RankThreads> threads_;
  std::unique_ptr<BoundBatch> batch_;
  bool has_outputs_ = false;
  bool states_intact_ = true;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_SESSION_H_
