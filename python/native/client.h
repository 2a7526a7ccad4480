// A session and its plans, as one process of a Python program drives them. It knows nothing of
// Python; module.cc binds it.
//
// In a job, all the processes must make the same calls, unless a method says otherwise.

#ifndef PYTHON_NATIVE_CLIENT_H_
#define PYTHON_NATIVE_CLIENT_H_

#include <atomic>
#include <deque>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/checkpoint/states.h"
#include "runtime/distributed/job/job.h"
#include "runtime/io/tensor.h"
#include "runtime/plan/plan_file.h"
#include "runtime/session/session.h"
#include "runtime/train/step_driver.h"

namespace lockstep::python {

struct StateInfo {
  std::vector<std::string> names;
  plan::StateKind kind;
  bool divided;                // in any way, so that no rank need hold all of it
  int64_t rows, inner, stage;  // as in plan::State
  bool written;                // by the plan's steps
  bool lent;                   // the first rank uses the memory that was offered
};

struct PlanInfo {
  runtime::PlanId id;
  std::vector<StateInfo> states;
  std::vector<std::string> outputs;
  std::string recipe;  // as JSON
};

// A plan, and the name of one of its states.
using StateRef = std::pair<runtime::PlanId, std::string>;

// A step's outputs; or the number of the guard at which it ended, and the value found there.
using StepResult = std::variant<std::vector<runtime::Tensor>, std::pair<uint32_t, int64_t>>;

// The texts are as the command's flags take them, or empty.
struct ClientOptions {
  std::string devices;
  std::string split;
  std::string memory_limit;
  runtime::Seconds timeout = runtime::kDefaultTimeout;
};

class Client {
 public:
  // The job must outlive it. The devices are opened with the first plan.
  Client(runtime::Job& job, ClientOptions options) : job_(job), options_(std::move(options)) {}

  [[nodiscard]] runtime::Job& job() const { return job_; }

  // Of this process, once it has a plan.
  [[nodiscard]] int ranks() const { return session_->assignment().ranks(); }

  // The plan's states that `aliases` names use the memory of earlier plans' states. On the first
  // rank, the others use the memory of the tensors that are `offered` under their names, if they
  // can.
  absl::StatusOr<PlanInfo> AddPlan(const std::filesystem::path& path,
                                   const std::map<std::string, StateRef>& aliases,
                                   const runtime::TensorMap& offered);

  // Has a state that is on offered memory use this tensor's instead. False if it cannot.
  absl::StatusOr<bool> Move(runtime::PlanId id, const std::string& name,
                            const runtime::TensorView& tensor);

  // Whether the batch meets the plan's conditions on sizes. One process may ask alone.
  [[nodiscard]] bool Admits(runtime::PlanId id, const runtime::TensorMap& batch) const;

  // The outputs are of this process's rows if it brings its own, and otherwise whole.
  absl::StatusOr<StepResult> Step(const runtime::StepRequest& request);

  // One process may do this alone, unless a state is divided.
  absl::StatusOr<std::vector<runtime::Tensor>> Read(runtime::PlanId id,
                                                    const std::vector<std::string>& names);

  // Whether the tensor equals the state, as far as this process holds that. It may do this alone.
  absl::StatusOr<bool> Holds(runtime::PlanId id, const std::string& name,
                             const runtime::TensorView& tensor);

  // Sets the named states, or on an error none. With `from_first`, the first process's values
  // count. Without, a process may do this alone.
  absl::Status Write(runtime::PlanId id, const std::vector<std::string>& names,
                     const runtime::TensorMap& tensors, bool from_first);

  // For float64 scalars. A process may do these alone.
  absl::StatusOr<std::vector<double>> ReadNumbers(runtime::PlanId id,
                                                  const std::vector<std::string>& names);
  absl::Status WriteNumbers(runtime::PlanId id, const std::map<std::string, double>& numbers);

  absl::Status Save(runtime::PlanId id, const std::filesystem::path& path,
                    const runtime::Amendments& amendments);
  // Returns warnings.
  absl::StatusOr<std::vector<std::string>> Restore(runtime::PlanId id,
                                                   const runtime::Checkpoint& checkpoint,
                                                   const std::set<std::string>& ignored);

 private:
  absl::StatusOr<runtime::DeviceAssignment> Assignment(const plan::Program& program);
  absl::StatusOr<runtime::PlanId> Open(const runtime::Plan& plan,
                                       const runtime::DeviceAssignment& assignment,
                                       const runtime::StateAliases& aliases,
                                       const runtime::LentMemory& lent);
  absl::StatusOr<runtime::Tensor> WholeOutput(const plan::Output& output);
  absl::StatusOr<runtime::Tensor> OwnOutput(const runtime::StepRequest& request,
                                            const plan::Output& output);
  absl::StatusOr<runtime::TensorSet> TakeFromFirst(const runtime::TensorMap& tensors);
  [[nodiscard]] absl::StatusOr<const plan::State*> StateOf(runtime::PlanId id,
                                                           const std::string& name) const;

  runtime::Job& job_;
  const ClientOptions options_;
  std::deque<runtime::Plan> plans_;  // those that failed to load too
  std::unique_ptr<runtime::Session> session_;
  std::vector<std::map<std::string, const plan::State*>> states_;  // by plan, under all their names
};

}  // namespace lockstep::python

#endif  // PYTHON_NATIVE_CLIENT_H_
