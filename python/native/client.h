// A session and its plans, as one process of a Python program drives them.
//
// A request is a JSON object whose "call" names the method, and tensors by name; so is a reply. In
// a job, a method that involves the other processes first checks that all have called it alike.

#ifndef PYTHON_NATIVE_CLIENT_H_
#define PYTHON_NATIVE_CLIENT_H_

#include <deque>
#include <memory>
#include <optional>
#include "nlohmann/json.hpp"
#include "runtime/session/session.h"

namespace lockstep::binding {

using Json = nlohmann::json;

struct Request {
  Json fields;
  runtime::TensorMap tensors;
  const std::atomic<bool>* interrupt = nullptr;
};

struct Reply {
  Json fields = Json::object();
  std::vector<runtime::Tensor> tensors;
};

class Workshop {
 public:
  // The job must outlive it.
  explicit Workshop(runtime::Job& job) : job_(job) {}

  [[nodiscard]] runtime::Job& job() const { return job_; }
  absl::StatusOr<Reply> Serve(const Request& request);

 private:
  absl::StatusOr<Reply> Add(const Request& request);
  absl::StatusOr<runtime::PlanId> Open(const runtime::Plan& plan, const Json& fields);
  absl::StatusOr<Reply> Step(const Request& request, runtime::PlanId id);
  absl::StatusOr<runtime::Tensor> WholeOutput(const plan::Output& output);
  absl::StatusOr<Reply> Read(const Request& request, runtime::PlanId id);
  absl::StatusOr<Reply> Holds(const Request& request, runtime::PlanId id);
  absl::StatusOr<Reply> Write(const Request& request, runtime::PlanId id);
  absl::StatusOr<Reply> Load(const Request& request, runtime::PlanId id);
  absl::StatusOr<runtime::TensorSet> TakeFromFirst(const runtime::TensorMap& tensors);
  [[nodiscard]] absl::StatusOr<const plan::State*> StateOf(runtime::PlanId id,
                                                           const std::string& name) const;

  runtime::Job& job_;
  std::deque<runtime::Plan> plans_;  // those that failed to load too
  std::unique_ptr<runtime::Session> session_;
};

// Fails unless all the job's processes say the same.
absl::Status RequireSameCall(runtime::Job& job, const std::string& call);

}  // namespace lockstep::binding

#endif  // PYTHON_NATIVE_CLIENT_H_
