#include "benchmarks/dense/cores.h"

#include <sched.h>

#include <atomic>
#include <fstream>
#include <stdexcept>
#include <vector>

#include "runtime/backends/cpu/parallel.h"

namespace lockstep::benchmarks {

void PinThreads(int threads) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  if (std::ssize(cores) < threads)
    throw std::runtime_error("there are more threads than cores; lower --threads");
  runtime::ForEach(threads, threads, [&](int thread, int64_t) {
    cpu_set_t own{};
    CPU_SET(cores[thread], &own);
    sched_setaffinity(0, sizeof own, &own);
  });
}

double SecondsWaited(int threads) {
  std::atomic<int64_t> nanoseconds = 0;
  runtime::ForEach(threads, threads, [&](int, int64_t) {
    int64_t ran = 0, waited = 0;
    std::ifstream("/proc/thread-self/schedstat") >> ran >> waited;
    nanoseconds += waited;
  });
  return 1e-9 * static_cast<double>(nanoseconds);
}

}  // namespace lockstep::benchmarks
