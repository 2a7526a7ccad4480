// Dividing machines' cores among the ranks of a job.
//
// A launcher may bind processes to cores of their own, to a socket that they share, or not at all.
// One rule covers them all: each core is shared equally by the ranks that may run on it.

#ifndef RUNTIME_SESSION_CORES_H_
#define RUNTIME_SESSION_CORES_H_

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::runtime {

// What one process asks of its machine.
struct CoreClaim {
  int64_t machine = 0;
  int64_t ranks = 1;
  std::vector<bool> allowed;  // by core; all claims have the same length
};

// This process's claim.
CoreClaim ClaimCores(int ranks);

// How many whole cores each rank of a process has to itself; perhaps none.
int CoresARank(std::span<const CoreClaim> claims, int process);

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_CORES_H_
