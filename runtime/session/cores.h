// Dividing machines' cores among the ranks of a job.
//
// A launcher may bind processes to cores of their own, to a socket that they share, or not at all.
// One rule covers them all: each core is shared equally by the ranks that may run on it. So
// is each cgroup's quota by the ranks in that group, and a rank gets the least of these shares.

#ifndef RUNTIME_SESSION_CORES_H_
#define RUNTIME_SESSION_CORES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/session/cpu_quota.h"

namespace lockstep::runtime {

// What one process asks of its machine.
struct CoreClaim {
  int64_t machine = 0;
  int64_t ranks = 1;
  std::vector<bool> allowed;  // by core; all claims have the same length
  std::vector<CpuQuota> quotas;
};

// This process's claim.
CoreClaim ClaimCores(int ranks);

// How many whole cores each rank of a process has to itself; perhaps none.
int CoresARank(std::span<const CoreClaim> claims, int process);

// The threads for each of this process's `ranks`, when each has `cores`. Together they stay within
// OMP_NUM_THREADS, except that every rank has at least one.
int ThreadsARank(int cores, int ranks);

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_CORES_H_
