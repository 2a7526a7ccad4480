#include "python/native/job.h"

#include <optional>

#include "nanobind/stl/optional.h"
#include "nanobind/stl/string.h"
#include "python/native/errors.h"
#include "python/native/queued_transport.h"
#include "runtime/distributed/job/facts.h"
#include "runtime/distributed/job/join.h"
#include "runtime/distributed/job/launcher.h"

namespace lockstep::python {

namespace nb = nanobind;
using runtime::Job;
using runtime::Seconds;

absl::Status RequireSameCall(Job& job, const std::string& call) {
  if (job.processes() == 1) return absl::OkStatus();
  return runtime::RequireSame(job, {{"what they do next", call}});
}

absl::Status Leave(Job& job, absl::Status status) {
  if (job.processes() == 1) return status;
  job.Leave(status);
  job.Report([](const absl::Status&) {});  // Every process raises an exception of its own.
  return absl::IsAborted(status) ? job.Cause() : status;
}

void BindJob(nb::module_& module) {
  module.attr("DEFAULT_TIMEOUT") = Seconds(runtime::kDefaultTimeout).count();
  nb::class_<Job>(module, "Job")
      .def_prop_ro("process", &Job::process)
      .def_prop_ro("processes", &Job::processes)
      .def(
          "leave",
          [](Job& job, double timeout, const std::optional<std::string>& failure) {
            WithoutGil([&] {
              job.InterruptWith(nullptr);
              const absl::Status status =
                  failure ? absl::UnknownError(*failure) : RequireSameCall(job, "exit");
              return status.ok() ? runtime::CloseJob(job, Seconds(timeout)) : Leave(job, status);
            });
          },
          nb::arg("timeout"), nb::arg("failure").none())
      .def("leave_alone", [](Job& job, const std::string& cause) {
        WithoutGil([&] {
          absl::Status earlier = job.failure();
          job.Leave(absl::UnknownError(cause));
          earlier.Update(job.Close());
          return earlier;
        });
      });
  module.def("under_torch_launcher", runtime::UnderTorchLauncher);
  BindQueuedTransport(module);
  // The job is never freed.
  module.def(
      "join",
      [](double timeout) {
        return WithoutGil([&] { return runtime::JoinJob(Seconds(timeout)); }).release();
      },
      nb::rv_policy::reference);
}

}  // namespace lockstep::python
