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
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/distributed/job/job.h"
#include "runtime/io/tensor.h"
#include "runtime/plan/plan_file.h"
#include "runtime/session/session.h"

namespace lockstep::python {

struct StateInfo {
  std::vector<std::string> names;
  plan::StateKind kind;
  bool sharded;
};

struct PlanInfo {
  runtime::PlanId id;
  std::vector<StateInfo> states;
  std::vector<std::string> outputs;
  double lr;  // the recipe's
};

// A plan, and the name of one of its states.
using StateRef = std::pair<runtime::PlanId, std::string>;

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

  // The plan's states that `aliases` names use the memory of earlier plans' states.
  absl::StatusOr<PlanInfo> AddPlan(const std::filesystem::path& path,
                                   const std::map<std::string, StateRef>& aliases);

  // Returns the outputs: of this process's rows if it brings its own, and otherwise whole.
  absl::StatusOr<std::vector<runtime::Tensor>> Step(runtime::PlanId id,
                                                    const runtime::TensorMap& batch, bool own_rows,
                                                    const std::atomic<bool>* interrupt);

  // One process may do this alone, unless a state is sharded.
  absl::StatusOr<std::vector<runtime::Tensor>> Read(runtime::PlanId id,
                                                    const std::vector<std::string>& names);

  // Whether the tensor equals the state, as far as this process holds that. It may do this alone.
  absl::StatusOr<bool> Holds(runtime::PlanId id, const std::string& name,
                             const runtime::TensorView& tensor);

  // Sets the named states, or on an error none. With `from_first`, the first process's values
  // count. Without, a process may do this alone.
  absl::Status Write(runtime::PlanId id, const std::vector<std::string>& names,
                     const runtime::TensorMap& tensors, bool from_first);

  absl::Status Save(runtime::PlanId id, const std::filesystem::path& path);
  // Returns warnings.
  absl::StatusOr<std::vector<std::string>> Load(runtime::PlanId id,
                                                const std::filesystem::path& path);

 private:
  absl::StatusOr<runtime::PlanId> Open(const runtime::Plan& plan,
                                       const std::map<std::string, StateRef>& aliases);
  absl::StatusOr<runtime::Tensor> WholeOutput(const plan::Output& output);
  absl::StatusOr<runtime::TensorSet> TakeFromFirst(const runtime::TensorMap& tensors);
  [[nodiscard]] absl::StatusOr<const plan::State*> StateOf(runtime::PlanId id,
                                                           const std::string& name) const;

  runtime::Job& job_;
  const ClientOptions options_;
  std::deque<runtime::Plan> plans_;  // those that failed to load too
  std::unique_ptr<runtime::Session> session_;
};

}  // namespace lockstep::python

#endif  // PYTHON_NATIVE_CLIENT_H_
