// Jobs whose processes are threads of the test.

#ifndef RUNTIME_TESTING_JOBS_H_
#define RUNTIME_TESTING_JOBS_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/distributed/job/job.h"

namespace lockstep::runtime {

// What a process has sent, letters aside.
struct Traffic {
  int64_t messages = 0;
  int64_t bytes = 0;
};

// Runs `body` for every process at once, and waits for all. As with MPI's large messages, a send
// finishes only once it has been received.
std::vector<Traffic> OnProcesses(int processes, const std::function<void(Job&)>& body,
                                 Seconds timeout = Seconds(20));

}  // namespace lockstep::runtime

#endif  // RUNTIME_TESTING_JOBS_H_
