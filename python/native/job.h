// The job of processes, as Python joins and leaves it.

#ifndef PYTHON_NATIVE_JOB_H_
#define PYTHON_NATIVE_JOB_H_

#include <string>

#include "nanobind/nanobind.h"
#include "runtime/distributed/job/job.h"

namespace lockstep::python {

void BindJob(nanobind::module_& module);

// Fails unless all the processes give the same description of what they do next.
absl::Status RequireSameCall(runtime::Job& job, const std::string& call);

// The others must not be left waiting. Returns the cause, if this process only followed another.
absl::Status Leave(runtime::Job& job, absl::Status status);

}  // namespace lockstep::python

#endif  // PYTHON_NATIVE_JOB_H_
