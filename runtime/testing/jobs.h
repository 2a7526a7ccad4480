// Jobs whose processes are threads of the test.

#ifndef RUNTIME_TESTING_JOBS_H_
#define RUNTIME_TESTING_JOBS_H_

#include <functional>

#include "runtime/distributed/job/job.h"

namespace lockstep::runtime {

// Runs `body` for every process at once, and waits for all.
void OnProcesses(int processes, const std::function<void(Job&)>& body,
                 Seconds timeout = Seconds(20));

}  // namespace lockstep::runtime

#endif  // RUNTIME_TESTING_JOBS_H_
