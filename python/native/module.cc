// The C functions that python/lockstep/_native.py calls.

#include <memory>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "python/native/tensors.h"
#include "python/native/interrupt.h"
#include "python/native/client.h"
#include "runtime/distributed/job/join.h"

namespace lockstep::binding {
namespace {

using runtime::Job;

// A reply as C sees it: its fields as JSON, and its tensors, which the caller takes over.
struct Answer {
  const char* fields;
  DLManagedTensor* const* tensors;
  int64_t count;
};

struct OwnedAnswer : Answer {
  std::string text;
  std::vector<DLManagedTensor*> list;
};

template <typename Work>
Answer* Answering(const Work& work) {
  auto answer = std::make_unique<OwnedAnswer>();
  absl::StatusOr<Reply> reply = runtime::CatchExceptions(work);
  if (!reply.ok()) reply = Reply{{{"error", reply.status().message()}}};
  answer->text = reply->fields.dump(-1, ' ', true, Json::error_handler_t::replace);
  for (runtime::Tensor& tensor : reply->tensors)
    answer->list.push_back(HandOver(std::move(tensor)));
  static_cast<Answer&>(*answer) = {answer->text.c_str(), answer->list.data(),
                                   std::ssize(answer->list)};
  return answer.release();
}

// The others must not be left waiting. Returns the cause, if this process only followed another.
absl::Status Leave(Job& job, absl::Status status) {
  if (job.processes() == 1) return status;
  job.Leave(status);
  job.Report([&](const absl::Status& cause) {
    if (absl::IsAborted(status)) status = cause;
  });
  return status;
}

absl::StatusOr<Reply> Serve(Workshop& workshop, const char* fields,
                            const DLManagedTensor* const* tensors) {
  Request request{Json::parse(fields)};
  for (const std::string name : request.fields.at("tensors")) {
    const auto view = ViewOf((*tensors++)->dl_tensor);
    if (!view.ok()) return runtime::WithContext(runtime::Quoted(name), view.status());
    request.tensors[name] = *view;
  }
  if (request.fields.at("interruptible")) request.interrupt = &InterruptWatch::flag();
  std::optional<InterruptWatch> watch;
  if (request.interrupt != nullptr) watch.emplace();
  workshop.job().InterruptWith([flag = request.interrupt] {
    return flag != nullptr && *flag ? absl::CancelledError("stopped by Ctrl-C") : absl::OkStatus();
  });
  absl::StatusOr<Reply> reply = runtime::CatchExceptions([&] { return workshop.Serve(request); });
  if (reply.ok() || !request.fields.contains("together")) return reply;
  return Leave(workshop.job(), reply.status());
}

}  // namespace

// Once in a process's life. The job is never freed.
extern "C" Answer* lockstep_join(double timeout, Job** job) {
  return Answering([&]() -> absl::StatusOr<Reply> {
    LOCKSTEP_ASSIGN_OR_RETURN(std::unique_ptr<Job> joined, cli::JoinJob(runtime::Seconds(timeout)));
    *job = joined.release();
    return Reply{{{"process", (*job)->process()}, {"processes", (*job)->processes()}}};
  });
}

// With a `failure`, the other processes fail too.
extern "C" Answer* lockstep_leave(Job* job, double timeout, const char* failure) {
  return Answering([&]() -> absl::StatusOr<Reply> {
    job->InterruptWith(nullptr);
    const absl::Status status =
        failure != nullptr ? absl::UnknownError(failure) : RequireSameCall(*job, "exit");
    if (!status.ok()) return Leave(*job, status);
    LOCKSTEP_RETURN_IF_ERROR(cli::CloseJob(*job, runtime::Seconds(timeout)));
    return Reply();
  });
}

extern "C" void lockstep_forget(Answer* answer) { delete static_cast<OwnedAnswer*>(answer); }

extern "C" Workshop* lockstep_open(Job* job) { return new (std::nothrow) Workshop(*job); }

extern "C" void lockstep_close(Workshop* workshop) { delete workshop; }

// `fields` lists the names of the tensors.
extern "C" Answer* lockstep_call(Workshop* workshop, const char* fields,
                                 const DLManagedTensor* const* tensors) {
  return Answering([&] { return Serve(*workshop, fields, tensors); });
}

}  // namespace lockstep::binding
